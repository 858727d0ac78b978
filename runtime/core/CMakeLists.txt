find_package(Threads REQUIRED)

add_library(ReshardCore STATIC
  Binding.cpp
  CopyBuilder.cpp
  Encoding.cpp
  Executor.cpp
  Matcher.cpp
  Roster.cpp
  Routes.cpp
  Runner.cpp
  Schedule.cpp
  StoreClient.cpp
  System.cpp
  Team.cpp
  TensorTable.cpp
  Verify.cpp
  Wait.cpp)
target_include_directories(ReshardCore SYSTEM PRIVATE ${RESHARD_XXHASH_INCLUDE})
target_link_libraries(ReshardCore PUBLIC ReshardPlan Threads::Threads)
# Transforms round after every operation, as torch does.
target_compile_options(ReshardCore PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)

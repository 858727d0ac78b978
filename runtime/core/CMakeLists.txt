find_package(Threads REQUIRED)

add_library(ReshardCore STATIC
  Wait.cpp)
target_link_libraries(ReshardCore PUBLIC ReshardPlan Threads::Threads)
# Transforms round after every operation, as torch does.
target_compile_options(ReshardCore PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)

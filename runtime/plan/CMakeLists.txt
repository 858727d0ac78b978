find_program(RESHARD_FLATC flatc REQUIRED)
find_path(RESHARD_FLATBUFFERS_INCLUDE flatbuffers/flatbuffers.h REQUIRED)
find_path(RESHARD_XXHASH_INCLUDE xxhash.h REQUIRED)

add_custom_command(
  OUTPUT Plan_generated.h
  COMMAND ${RESHARD_FLATC} --cpp ${CMAKE_CURRENT_SOURCE_DIR}/Plan.fbs
  DEPENDS Plan.fbs)

add_library(ReshardPlan STATIC
  Box.cpp
  Conversion.cpp
  Decode.cpp
  DType.cpp
  Encode.cpp
  Encoding.cpp
  Files.cpp
  Images.cpp
  Inboxes.cpp
  Kept.cpp
  Layouts.cpp
  Mesh.cpp
  Names.cpp
  Pipelining.cpp
  Plan_generated.h
  PlanFile.cpp
  RankSets.cpp
  Slices.cpp
  ValidateLayouts.cpp
  ValidatePlan.cpp)
target_include_directories(ReshardPlan SYSTEM PRIVATE
  ${RESHARD_FLATBUFFERS_INCLUDE} ${RESHARD_XXHASH_INCLUDE})

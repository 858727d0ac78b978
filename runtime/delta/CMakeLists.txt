add_library(ReshardDelta STATIC Delta.cpp Scans.cpp ScansAvx2.cpp ScansAvx512.cpp)
target_include_directories(ReshardDelta SYSTEM PRIVATE ${RESHARD_XXHASH_INCLUDE})
target_link_libraries(ReshardDelta PUBLIC ReshardPlan)

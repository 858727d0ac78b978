add_library(ReshardMemory STATIC
  HostArena.cpp
  Registry.cpp)
target_link_libraries(ReshardMemory PUBLIC ReshardCore)

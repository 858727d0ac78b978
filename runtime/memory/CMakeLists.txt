add_library(ReshardMemory STATIC
  HostArena.cpp
  HostUsage.cpp
  Registry.cpp)
target_link_libraries(ReshardMemory PUBLIC ReshardCore)

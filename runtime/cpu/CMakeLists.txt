add_library(ReshardCpu STATIC
  CpuBackend.cpp
  CpuDevice.cpp
  HostLink.cpp
  Pull.cpp
  Rows.cpp
  RowsAvx2.cpp
  SmallCopies.cpp
  Tile.cpp)
target_link_libraries(ReshardCpu PUBLIC ReshardCore)

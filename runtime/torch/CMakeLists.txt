add_library(ReshardTorch STATIC
  C10d.cpp
  TorchBackend.cpp
  TorchExecutor.cpp
  TorchMemory.cpp)
target_link_libraries(ReshardTorch PUBLIC
  ReshardCpu ReshardCuda ReshardMemory LibTorch::LibTorch)
# Nothing here is hot, and optimising torch's headers is slow.
target_compile_options(ReshardTorch PRIVATE -O1)

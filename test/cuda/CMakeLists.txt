if(NOT RESHARD_CUDA)
  return()
endif()

# The back end's own objects, linked against the double instead of NVIDIA's libraries.
add_library(ReshardCudaOnDouble STATIC
  $<TARGET_OBJECTS:ReshardCudaHost>
  double/Launch.cpp
  double/Memory.cpp
  double/Nccl.cpp
  double/Runtime.cpp
  double/Scheduler.cpp)
target_link_libraries(ReshardCudaOnDouble PUBLIC ReshardCore CudaKit::Headers ${CMAKE_DL_LIBS})
target_compile_options(ReshardCudaOnDouble PRIVATE -O1)
set_source_files_properties(double/Launch.cpp PROPERTIES COMPILE_OPTIONS
  "-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")

reshard_add_unit_test(CudaKernelTests SOURCES KernelTest.cpp LIBRARIES ReshardCudaOnDouble)

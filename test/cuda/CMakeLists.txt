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

add_library(CudaCommonTests OBJECT DeviceTest.cpp KernelTest.cpp)
target_link_libraries(CudaCommonTests PUBLIC ReshardCore CudaKit::Headers GTest::gmock)
target_compile_options(CudaCommonTests PRIVATE -O0)
add_library(CudaCopyBenchMain OBJECT CopyBench.cpp)
target_link_libraries(CudaCopyBenchMain PUBLIC ReshardCore CudaKit::Headers)
target_compile_options(CudaCopyBenchMain PRIVATE -O0)

reshard_add_unit_test(CudaTestsOnDouble
  SOURCES OnDoubleTest.cpp LIBRARIES CudaCommonTests ReshardCudaOnDouble)
add_executable(CudaCopyBenchOnDouble)
target_link_libraries(CudaCopyBenchOnDouble PRIVATE CudaCopyBenchMain ReshardCudaOnDouble)

# The same objects against NVIDIA's libraries. Every build links them; `tools/dev gpu` runs them.
add_executable(CudaTests)
target_link_libraries(CudaTests PRIVATE CudaCommonTests ReshardCuda GTest::gmock_main)
add_executable(CudaCopyBench)
target_link_libraries(CudaCopyBench PRIVATE CudaCopyBenchMain ReshardCuda)

list(JOIN RESHARD_CUDA_ARCHITECTURES "," architectures)
add_test(NAME CudaKernelCode COMMAND ${CMAKE_COMMAND}
  -DOBJECT=${PROJECT_BINARY_DIR}/runtime/cuda/CopyKernel.o -DARCHITECTURES=${architectures}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/CheckKernel.cmake)

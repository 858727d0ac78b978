list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_SOURCE_DIR})
if(NOT DEFINED RESHARD_CUDA)
  find_package(CudaKit 13 QUIET)
endif()
option(RESHARD_CUDA "Build the CUDA back end, which needs CUDA 13 and NCCL" ${CudaKit_FOUND})
set(RESHARD_CUDA_ARCHITECTURES "80;90;100" CACHE STRING
    "GPUs to compile for; newer ones run the PTX of the last")
message(STATUS "CUDA back end: ${RESHARD_CUDA}")

if(NOT RESHARD_CUDA)
  add_library(ReshardCuda STATIC NoCuda.cpp)
  target_link_libraries(ReshardCuda PUBLIC ReshardCore)
  return()
endif()
find_package(CudaKit 13 REQUIRED)

# All but the kernel and NVIDIA's libraries, which tests replace with a double.
add_library(ReshardCudaHost OBJECT
  Communicators.cpp
  Context.cpp
  CudaBackend.cpp
  CudaDevice.cpp
  CudaMemory.cpp
  CudaProgram.cpp
  NcclTransport.cpp
  Waves.cpp)
target_link_libraries(ReshardCudaHost PUBLIC ReshardCore CudaKit::Headers ${CMAKE_DL_LIBS})

list(GET RESHARD_CUDA_ARCHITECTURES -1 newest)
list(TRANSFORM RESHARD_CUDA_ARCHITECTURES REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0"
     OUTPUT_VARIABLE architectures)
# Where tests are built, a spill or a stack frame on any architecture fails the build.
set(resourceChecks --warn-on-spills,--warn-on-local-memory-usage)
if(RESHARD_TESTS)
  string(APPEND resourceChecks ,--warning-as-error)
endif()
# Uncompressed, the PTX in the object can be read by a test.
add_custom_command(
  OUTPUT CopyKernel.o
  COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${CudaKit_NVCC}
          -c ${CMAKE_CURRENT_SOURCE_DIR}/CopyKernel.cu -o CopyKernel.o -MD -MF CopyKernel.d
          -I${PROJECT_SOURCE_DIR} -std=c++20 -O3 --expt-relaxed-constexpr --fmad=false
          ${architectures} -gencode=arch=compute_${newest},code=compute_${newest} --no-compress
          -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler=-fPIC -Xptxas=${resourceChecks}
  DEPENDS CopyKernel.cu
  DEPFILE CopyKernel.d
  VERBATIM)

add_library(ReshardCuda STATIC $<TARGET_OBJECTS:ReshardCudaHost> CopyKernel.o)
target_link_libraries(ReshardCuda PUBLIC ReshardCore PRIVATE CudaKit::Libraries ${CMAKE_DL_LIBS})

# Finds nvcc, the CUDA runtime and NCCL, in a toolkit or in NVIDIA's Python wheels. CMake's own
# CUDA support is not used: it cannot read the wheels' layout, and 3.25.1 lacks C++20 for nvcc.
#
# Defines CudaKit_NVCC, CudaKit_VERSION, CudaKit::Headers and CudaKit::Libraries.

# Torch's wheels come with both libraries, and those are the ones that it loads.
if(LibTorch_LIBRARY_DIR)
  get_filename_component(wheels ${LibTorch_LIBRARY_DIR}/../../nvidia ABSOLUTE)
  set(CudaKit_WHEELS ${wheels}/cu13 ${wheels}/nccl)
  # Beside any other torch, nothing would have loaded them when the package is imported.
  set(torchRequirement CudaKit_TORCH_FOR_CUDA_13)
  if(EXISTS ${LibTorch_LIBRARY_DIR}/libc10_cuda.so)
    file(STRINGS ${LibTorch_LIBRARY_DIR}/libc10_cuda.so CudaKit_TORCH_FOR_CUDA_13
         REGEX "^libcudart\\.so\\.13$" LIMIT_COUNT 1)
  endif()
endif()

find_program(CudaKit_NVCC nvcc
  HINTS ${CudaKit_WHEELS} ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(CudaKit_NVCC)
  execute_process(COMMAND ${CudaKit_NVCC} --version OUTPUT_VARIABLE CudaKit_VERSION)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" CudaKit_VERSION "${CudaKit_VERSION}")
  set(CudaKit_VERSION ${CMAKE_MATCH_1})
  file(REAL_PATH ${CudaKit_NVCC} toolkit)
  get_filename_component(toolkit ${toolkit}/../.. ABSOLUTE)

  find_path(CudaKit_INCLUDE_DIR cuda_runtime_api.h HINTS ${toolkit} PATH_SUFFIXES include)
  set(places HINTS ${CudaKit_WHEELS} ${toolkit} PATH_SUFFIXES include lib64 lib)
  find_path(CudaKit_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h ${places})
  find_path(CudaKit_NCCL_INCLUDE_DIR nccl.h ${places})
  find_library(CudaKit_RUNTIME libcudart.so.13 ${places})
  find_library(CudaKit_NCCL libnccl.so.2 ${places})
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(CudaKit
  REQUIRED_VARS CudaKit_NVCC CudaKit_INCLUDE_DIR CudaKit_NVTX_INCLUDE_DIR
                CudaKit_NCCL_INCLUDE_DIR CudaKit_RUNTIME CudaKit_NCCL ${torchRequirement}
  VERSION_VAR CudaKit_VERSION
  REASON_FAILURE_MESSAGE
  "beside a torch for CUDA 13, run: pip install 'cuda-toolkit[cccl,crt,nvcc,nvvm]'")

if(CudaKit_FOUND AND NOT TARGET CudaKit::Headers)
  add_library(CudaKit::Headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(CudaKit::Headers INTERFACE
    ${CudaKit_INCLUDE_DIR} ${CudaKit_NCCL_INCLUDE_DIR} ${CudaKit_NVTX_INCLUDE_DIR})
  add_library(CudaKit::Libraries INTERFACE IMPORTED GLOBAL)
  target_link_libraries(CudaKit::Libraries INTERFACE ${CudaKit_RUNTIME} ${CudaKit_NCCL})
endif()

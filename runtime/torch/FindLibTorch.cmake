# Finds the LibTorch inside the torch package of Python_EXECUTABLE, or under LibTorch_ROOT.
# Torch's own CMake package is not used: a CUDA wheel's demands a CUDA toolkit.
#
# Defines LibTorch::LibTorch, LibTorch_VERSION and LibTorch_LIBRARY_DIR.

if(NOT LibTorch_ROOT AND TORCH_INSTALL_PREFIX) # After find_package(Torch).
  set(LibTorch_ROOT ${TORCH_INSTALL_PREFIX})
elseif(NOT LibTorch_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE LibTorch_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

set(LibTorch_VERSION_HEADER ${LibTorch_ROOT}/include/torch/headeronly/version.h)
if(EXISTS ${LibTorch_VERSION_HEADER})
  set(LibTorch_LIBRARY_DIR ${LibTorch_ROOT}/lib)
  file(READ ${LibTorch_VERSION_HEADER} LibTorch_VERSION)
  string(REGEX MATCH "\"([0-9]+\\.[0-9]+\\.[0-9]+)\"" LibTorch_VERSION "${LibTorch_VERSION}")
  set(LibTorch_VERSION ${CMAKE_MATCH_1})
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_LIBRARY_DIR
  VERSION_VAR LibTorch_VERSION HANDLE_VERSION_RANGE
  REASON_FAILURE_MESSAGE
  "set Python_EXECUTABLE to a Python that has torch, or LibTorch_ROOT to a LibTorch folder")

if(LibTorch_FOUND AND NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::LibTorch INTERFACE
    ${LibTorch_ROOT}/include ${LibTorch_ROOT}/include/torch/csrc/api/include)
  target_compile_definitions(LibTorch::LibTorch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  target_link_libraries(LibTorch::LibTorch INTERFACE
    ${LibTorch_LIBRARY_DIR}/libtorch_cpu.so ${LibTorch_LIBRARY_DIR}/libc10.so)
endif()

include(InstallSources.cmake)

# The Python package saves plans through the runtime, so pip always builds that much.
if(SKBUILD AND NOT RESHARD_RUNTIME)
  set(RESHARD_RUNTIME ON)
  set(RESHARD_TORCH OFF)
  set(RESHARD_CUDA OFF)
endif()

add_subdirectory(plan)
add_subdirectory(delta)
if(NOT RESHARD_RUNTIME)
  return()
endif()
add_subdirectory(core)
add_subdirectory(cpu)
add_subdirectory(memory)

list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_SOURCE_DIR}/torch)
if(RESHARD_TORCH AND SKBUILD)
  # Without one, the package builds its LibTorch layer on first use.
  find_package(LibTorch 2.10 QUIET)
elseif(RESHARD_TORCH)
  find_package(LibTorch 2.10 REQUIRED)
endif()

add_subdirectory(cuda)
if(LibTorch_FOUND)
  add_subdirectory(torch)
  include(Install.cmake)
endif()
if(LibTorch_FOUND OR SKBUILD)
  add_subdirectory(python)
endif()

add_subdirectory(plan)
if(RESHARD_RUNTIME)
  add_subdirectory(core)
  add_subdirectory(cpu)
  add_subdirectory(memory)
endif()

if(RESHARD_RUNTIME AND RESHARD_TORCH)
  list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_SOURCE_DIR}/torch)
  find_package(LibTorch 2.11 REQUIRED)
endif()

if(RESHARD_RUNTIME)
  add_subdirectory(cuda)
endif()

if(RESHARD_RUNTIME AND RESHARD_TORCH)
  add_subdirectory(python)
endif()

add_subdirectory(plan)

if(RESHARD_RUNTIME AND RESHARD_TORCH)
  list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_SOURCE_DIR}/torch)
  find_package(LibTorch 2.11 REQUIRED)
  add_subdirectory(python)
endif()

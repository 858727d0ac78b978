# LLVM's support library alone: JSON, YAML and command-line options.
add_library(ReshardLLVM INTERFACE)
target_include_directories(ReshardLLVM SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(ReshardLLVM INTERFACE LLVM)

add_subdirectory(import)

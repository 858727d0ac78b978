add_executable(reshard-opt reshard-opt.cpp)
target_link_libraries(reshard-opt PRIVATE ReshardPasses MLIROptLib)

add_executable(reshard-compiler
  compiler/Compile.cpp
  compiler/Explain.cpp
  compiler/Main.cpp
  compiler/ModelFlags.cpp
  compiler/Report.cpp
  compiler/Verify.cpp)
target_link_libraries(reshard-compiler
  PRIVATE ReshardCost ReshardImport ReshardPasses)
set_source_files_properties(compiler/Main.cpp PROPERTIES
  COMPILE_DEFINITIONS RESHARD_VERSION="${PROJECT_VERSION}")

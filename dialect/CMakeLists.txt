# LLVM's support library alone: JSON, YAML and command-line options.
add_library(ReshardLLVM INTERFACE)
target_include_directories(ReshardLLVM SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(ReshardLLVM INTERFACE LLVM)

add_subdirectory(import)

# What the compiler needs that has nothing to do with MLIR.
add_library(ReshardAlgebra STATIC
  Clusters.cpp
  Keywords.cpp
  LayoutAlgebra.cpp
  Quantities.cpp)
target_link_libraries(ReshardAlgebra PUBLIC ReshardPlan PRIVATE ReshardLLVM)

# reshard_tablegen(<output> <input> <generator flags...>)
function(reshard_tablegen output input)
  file(GLOB definitions ${CMAKE_CURRENT_SOURCE_DIR}/*.td)
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${LLVM_TOOLS_BINARY_DIR}/mlir-tblgen ${includes}
            -I${PROJECT_SOURCE_DIR} ${ARGN} --write-if-changed
            ${CMAKE_CURRENT_SOURCE_DIR}/${input} -o ${output}
    DEPENDS ${definitions})
endfunction()

reshard_tablegen(Dialect.h.inc Dialect.td -gen-dialect-decls)
reshard_tablegen(Dialect.cpp.inc Dialect.td -gen-dialect-defs)
reshard_tablegen(Attributes.h.inc Dialect.td -gen-attrdef-decls)
reshard_tablegen(Attributes.cpp.inc Dialect.td -gen-attrdef-defs)
reshard_tablegen(Types.h.inc Dialect.td -gen-typedef-decls)
reshard_tablegen(Types.cpp.inc Dialect.td -gen-typedef-defs)
reshard_tablegen(Ops.h.inc Ops.td -gen-op-decls)
reshard_tablegen(Ops.cpp.inc Ops.td -gen-op-defs)

add_library(ReshardDialect STATIC
  Attributes.cpp.inc Attributes.h.inc
  Dialect.cpp.inc Dialect.h.inc
  Ops.cpp.inc Ops.h.inc
  Types.cpp.inc Types.h.inc
  Dialect.cpp
  LayoutsIR.cpp
  Ops.cpp
  Progress.cpp
  Syntax.cpp
  verify/Actions.cpp
  verify/Layouts.cpp
  verify/Moves.cpp
  verify/Rounds.cpp)
target_link_libraries(ReshardDialect PUBLIC ReshardAlgebra ReshardLLVM MLIRIR)
# Generated boilerplate: optimising it harder only slows the build.
set_source_files_properties(Dialect.cpp PROPERTIES COMPILE_OPTIONS -O1)

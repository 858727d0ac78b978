reshard_add_unit_test(CompilerTests
  SOURCES CheckerTest.cpp CostTest.cpp GeometryTest.cpp
  LIBRARIES ImportTestSupport ReshardCost ReshardPasses)

add_test(NAME lit
  COMMAND ${LLVM_TOOLS_BINARY_DIR}/lit --verbose --succinct
          --param build=${PROJECT_BINARY_DIR}
          --param llvm_tools=${LLVM_TOOLS_BINARY_DIR}
          ${PROJECT_SOURCE_DIR}/test/lit)

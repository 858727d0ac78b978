// Runs the reshard passes by name, on IR in a file.

#include "passes/Passes.h"

#include "mlir/IR/DialectRegistry.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  registry.insert<reshard::ir::ReshardDialect>();
  reshard::ir::registerPassesAndPipeline();
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "reshard's pass driver\n", registry));
}

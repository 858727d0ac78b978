# The checker and the cost model read finished plans, and need no MLIR.
add_library(ReshardCheck STATIC
  check/Buffers.cpp
  check/Checker.cpp
  check/Deliveries.cpp
  check/Lifetimes.cpp
  check/MemoryModel.cpp
  check/StagingTrace.cpp
  check/Tiling.cpp)
target_link_libraries(ReshardCheck PUBLIC ReshardAlgebra)

add_library(ReshardCost STATIC
  cost/LowerBound.cpp
  cost/Simulator.cpp
  cost/Traffic.cpp)
target_link_libraries(ReshardCost PUBLIC ReshardCheck)

reshard_tablegen(Passes.h.inc Passes.td -gen-pass-decls -name Reshard)

add_library(ReshardPasses STATIC
  Passes.h.inc
  AddOperands.cpp
  AssignStaging.cpp
  Balancer.cpp
  ChooseSources.cpp
  Compiler.cpp
  Export.cpp
  FormCollectives.cpp
  Intersect.cpp
  Pipeline.cpp
  PlanMemory.cpp
  Relay.cpp
  Routing.cpp
  Schedule.cpp
  SplitRounds.cpp
  StagingLayout.cpp
  SwitchOrder.cpp
  Topology.cpp)
target_link_libraries(ReshardPasses
  PUBLIC ReshardCheck ReshardDialect MLIRPass
  PRIVATE MLIRParser)

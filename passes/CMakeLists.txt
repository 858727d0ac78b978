# The checker and the cost model read finished plans, and need no MLIR.
add_library(ReshardCheck STATIC
  check/Allowances.cpp
  check/Batches.cpp
  check/Buffers.cpp
  check/Checker.cpp
  check/Deliveries.cpp
  check/ExactCover.cpp
  check/ForwardTrace.cpp
  check/HostBuffers.cpp
  check/Lifetimes.cpp
  check/MemoryModel.cpp
  check/StagingTrace.cpp)
target_link_libraries(ReshardCheck PUBLIC ReshardAlgebra)

add_library(ReshardCost STATIC
  cost/Background.cpp
  cost/Copies.cpp
  cost/Links.cpp
  cost/LowerBound.cpp
  cost/Simulator.cpp
  cost/Traffic.cpp
  cost/Wire.cpp
  support/Topology.cpp)
target_link_libraries(ReshardCost PUBLIC ReshardCheck)

reshard_tablegen(Passes.h.inc Passes.td -gen-pass-decls -name Reshard)

add_library(ReshardPasses STATIC
  Passes.h.inc
  AddOperands.cpp
  AssignStaging.cpp
  Check.cpp
  ChooseSources.cpp
  Compiler.cpp
  Export.cpp
  FormCollectives.cpp
  Intersect.cpp
  Pipeline.cpp
  PlanMemory.cpp
  Relay.cpp
  Schedule.cpp
  SplitRounds.cpp
  support/Balancer.cpp
  support/Entries.cpp
  support/Groups.cpp
  support/PipelineLayout.cpp
  support/Rails.cpp
  support/Relayed.cpp
  support/Relays.cpp
  support/Route.cpp
  support/Routing.cpp
  support/StagingLayout.cpp
  support/Strategy.cpp
  support/SwitchOrder.cpp)
target_link_libraries(ReshardPasses
  PUBLIC ReshardCost ReshardDialect MLIRPass
  PRIVATE MLIRParser)

reshard_add_unit_test(PlanTests SOURCES SlicesTest.cpp LIBRARIES ReshardPlan)

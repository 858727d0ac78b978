add_library(ReshardTestModels STATIC FileStore.cpp Model.cpp Oracle.cpp Plans.cpp)
target_link_libraries(ReshardTestModels PUBLIC ReshardCore)
target_compile_options(ReshardTestModels PRIVATE -O1)

# The suite that every back end runs. Link it, and define makeBackend (Backend.h).
add_library(ReshardConformance OBJECT
  BindingTest.cpp FaultTest.cpp Job.cpp TransferTest.cpp)
target_link_libraries(ReshardConformance PUBLIC ReshardTestModels GTest::gmock)
target_compile_options(ReshardConformance PRIVATE -O0)

reshard_add_unit_test(RuntimeTests
  SOURCES CastTest.cpp CpuTest.cpp SocketNetwork.cpp
  LIBRARIES ReshardConformance ReshardCpu)

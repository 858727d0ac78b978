add_library(ImportTestSupport STATIC Inspect.cpp)
target_link_libraries(ImportTestSupport PUBLIC ReshardImport)
reshard_add_unit_test(ImportTests
  SOURCES FileTest.cpp LayoutTest.cpp ModelTest.cpp
  LIBRARIES ImportTestSupport)

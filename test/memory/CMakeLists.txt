reshard_add_unit_test(MemoryTests
  SOURCES HostUsageTest.cpp RegistryTest.cpp
  LIBRARIES ReshardMemory)

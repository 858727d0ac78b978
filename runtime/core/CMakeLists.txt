find_package(Threads REQUIRED)

add_library(ReshardCore STATIC
  Executor.cpp
  Wait.cpp
  background/Address.cpp
  background/BackgroundSync.cpp
  background/Fetcher.cpp
  background/Image.cpp
  background/Patcher.cpp
  background/Protocol.cpp
  background/Publisher.cpp
  background/Server.cpp
  background/Socket.cpp
  background/Subscriber.cpp
  binding/Binding.cpp
  binding/CopyBuilder.cpp
  binding/IdleEnds.cpp
  binding/KeptValues.cpp
  binding/Matcher.cpp
  binding/Overlaps.cpp
  binding/Routes.cpp
  binding/Schedule.cpp
  binding/TensorTable.cpp
  execution/DigestExchange.cpp
  execution/Digester.cpp
  execution/Replicas.cpp
  execution/Runner.cpp
  execution/Verify.cpp
  meeting/Barrier.cpp
  meeting/Coordinator.cpp
  meeting/HostPeers.cpp
  meeting/Refusal.cpp
  meeting/Rendezvous.cpp
  meeting/Roles.cpp
  meeting/StoreClient.cpp
  meeting/SubsetPoll.cpp
  meeting/Watchdog.cpp
  support/HostUsage.cpp
  support/Serialization.cpp
  support/System.cpp
  support/Threads.cpp)
target_include_directories(ReshardCore SYSTEM PRIVATE ${RESHARD_XXHASH_INCLUDE})
target_link_libraries(ReshardCore PUBLIC ReshardDelta Threads::Threads)
# Transforms round after every operation, as torch does.
target_compile_options(ReshardCore PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)

add_library(ReshardSwitch STATIC
  switch/Enter.cpp
  switch/Inventory.cpp
  switch/Offloads.cpp
  switch/Room.cpp
  switch/Sharing.cpp
  switch/Switch.cpp)
target_link_libraries(ReshardSwitch PUBLIC ReshardMemory)

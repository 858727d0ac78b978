add_library(ReshardTestModels STATIC FileStore.cpp Model.cpp Oracle.cpp Plans.cpp)
target_link_libraries(ReshardTestModels PUBLIC ReshardCore)
target_compile_options(ReshardTestModels PRIVATE -O1)

# The suite that every back end runs. Link it, and define makeBackend (Backend.h).
add_library(ReshardConformance OBJECT
  BindingTest.cpp CompiledTest.cpp FaultTest.cpp Job.cpp TransferTest.cpp)
target_link_libraries(ReshardConformance PUBLIC ReshardTestModels GTest::gmock)
target_compile_options(ReshardConformance PRIVATE -O0)
set(plan_folder ${CMAKE_CURRENT_BINARY_DIR}/plans)
set_source_files_properties(BackgroundTest.cpp CompiledTest.cpp PROPERTIES
  COMPILE_DEFINITIONS RESHARD_TEST_PLANS="${plan_folder}")

reshard_add_unit_test(RuntimeTests
  SOURCES BackgroundTest.cpp CastTest.cpp CpuTest.cpp SocketNetwork.cpp
  LIBRARIES ReshardConformance ReshardCpu)

reshard_add_unit_test(ScaleTests SOURCES ScaleTest.cpp LIBRARIES ReshardCore)

if(NOT RESHARD_COMPILER)
  return()
endif()

# add_test_plan(<name> <model> <train> <rollout> <staging> <flags...>)
function(add_test_plan name model train rollout staging)
  set(config ${CMAKE_CURRENT_SOURCE_DIR}/models/${model}.json)
  add_custom_command(
    OUTPUT ${plan_folder}/${name}.rplan
    COMMAND reshard-compiler compile ${config} --train ${train} --rollout ${rollout}
            --staging ${staging} ${ARGN} -o ${plan_folder}/${name}.rplan > /dev/null
    DEPENDS reshard-compiler ${config})
  set(plans ${plans} ${plan_folder}/${name}.rplan PARENT_SCOPE)
endfunction()

file(MAKE_DIRECTORY ${plan_folder})
set(hosts --cluster ${CMAKE_CURRENT_SOURCE_DIR}/models/two-ranks-per-host.json)
add_test_plan(casts dense fsdp2:dp=4,dtype=fp32 vllm:tp=2,replicas=2 4KiB ${hosts})
add_test_plan(stages dense megatron:tp=2,pp=2,vpp=2 vllm:tp=2,pp=2 1MiB)
add_test_plan(relays dense fsdp2:dp=2 vllm:replicas=4 8KiB ${hosts} --placement separate)
# Links this slow make even a tiny model worth pipelining.
set(slow --cluster ${CMAKE_CURRENT_SOURCE_DIR}/models/slow-network.json)
add_test_plan(pipeline dense fsdp2:dp=4 vllm:replicas=4 8KiB ${slow})
add_test_plan(helpers blocks fsdp2 vllm:quant=fp8,replicas=4 80KiB ${slow} --placement separate)
add_test_plan(gather dense megatron:tp=2,pp=2 vllm:tp=4 8KiB --strategy gather)
add_test_plan(experts experts megatron:dp=2,ep=2 vllm:tp=4 2KiB)
add_test_plan(lora experts fsdp2:dp=3,lora=3,lora_alpha=5 vllm:tp=2,ep=2 4KiB)
add_test_plan(fp8 blocks fsdp2:dp=3 vllm:tp=2,quant=fp8 40KiB)
add_test_plan(fp8-lora blocks fsdp2:dp=3,lora=2,lora_alpha=1,lora_targets=o_proj+k_proj
  vllm:quant=fp8 1MiB)
add_test_plan(background blocks fsdp2:dp=3,lora=2,lora_alpha=1,lora_targets=o_proj
  vllm:quant=fp8,replicas=2 1MiB --placement separate --background)
add_test_plan(deltas blocks fsdp2:dp=2 vllm:replicas=4 1MiB --placement separate --delta)
add_custom_target(ReshardTestPlans DEPENDS ${plans})
add_dependencies(ReshardConformance ReshardTestPlans)

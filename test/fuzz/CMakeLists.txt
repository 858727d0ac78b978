# `tools/dev fuzz` builds and runs these. A finding becomes a case in test/import, test/plan or test/delta.
set(RESHARD_FUZZ_SECONDS 60 CACHE STRING "How long each fuzzer runs")
add_custom_target(fuzz)

foreach(name ImportFuzzer PlanFuzzer DeltaFuzzer)
  add_executable(${name} ${name}.cpp ${PROJECT_SOURCE_DIR}/test/import/Inspect.cpp)
  target_link_libraries(${name} PRIVATE ReshardImport ReshardDelta)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer,address,undefined)
  set(corpus ${CMAKE_CURRENT_BINARY_DIR}/${name}.corpus)
  file(MAKE_DIRECTORY ${corpus})
  add_custom_target(run${name}
    COMMAND ${CMAKE_COMMAND} -E env RESHARD_FUZZ_CORPUS=${corpus} $<TARGET_FILE:${name}>
            ${corpus} -max_total_time=${RESHARD_FUZZ_SECONDS} -timeout=120 -verbosity=0
            -print_final_stats=1 -artifact_prefix=${CMAKE_CURRENT_BINARY_DIR}/
    DEPENDS ${name}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    USES_TERMINAL)
  add_dependencies(fuzz run${name})
endforeach()

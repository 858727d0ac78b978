find_package(GTest REQUIRED)

# reshard_add_unit_test(<name> SOURCES <files...> LIBRARIES <targets...>)
function(reshard_add_unit_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock_main)
  # Optimising GoogleTest's macros costs more time than it saves.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

add_subdirectory(plan)
if(RESHARD_RUNTIME)
  add_subdirectory(runtime)
  add_subdirectory(memory)
  add_subdirectory(cuda)
endif()
if(RESHARD_COMPILER)
  add_subdirectory(import)
  add_subdirectory(passes)
endif()

if(TARGET ReshardTorch)
  # Only so that clang-tidy knows its flags: test_install.py builds it against an installed copy.
  add_executable(LibTorchExample EXCLUDE_FROM_ALL ../docs/examples/libtorch/Sync.cpp)
  target_link_libraries(LibTorchExample PRIVATE ReshardTorch)
endif()

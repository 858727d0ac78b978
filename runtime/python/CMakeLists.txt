# The Python package's binaries: the runtime, the module that binds it, and the LibTorch layer.
# Only the module depends on the Python, and only the layer on the torch.

set(package ${CMAKE_CURRENT_BINARY_DIR}/reshard)
set(in_package COMPONENT python EXCLUDE_FROM_ALL)
find_package(Python REQUIRED COMPONENTS Interpreter)

function(reshard_ask_python result python)
  execute_process(COMMAND ${python} ${ARGN} OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE
                  COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

set(parts ReshardPlan ReshardDelta ReshardCore ReshardCpu ReshardCuda ReshardMemory ReshardSwitch)
file(CONFIGURE OUTPUT Empty.cpp CONTENT "")
add_library(ReshardShared SHARED ${CMAKE_CURRENT_BINARY_DIR}/Empty.cpp)
list(TRANSFORM parts REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE archives)
target_link_options(ReshardShared PRIVATE
  LINKER:--whole-archive ${archives} LINKER:--no-whole-archive LINKER:-z,defs)
target_link_libraries(ReshardShared PRIVATE ${parts})
set_target_properties(ReshardShared PROPERTIES
  OUTPUT_NAME reshard LIBRARY_OUTPUT_DIRECTORY ${package}/lib)
install(TARGETS ReshardShared DESTINATION reshard/lib ${in_package})

reshard_ask_python(pybind11 ${Python_EXECUTABLE} -c "import pybind11 as p\nprint(p.get_include())")
function(reshard_add_module target python)
  set(ask "import sysconfig\nprint(sysconfig")
  reshard_ask_python(headers ${python} -c "${ask}.get_path('include'))")
  reshard_ask_python(suffix ${python} -c "${ask}.get_config_var('EXT_SUFFIX'))")
  add_library(${target} MODULE
    bindings/ExecutorBindings.cpp
    bindings/MemoryBindings.cpp
    bindings/Module.cpp
    bindings/Pieces.cpp
    bindings/PlanBindings.cpp
    bindings/Snapshot.cpp)
  target_include_directories(${target} SYSTEM PRIVATE ${pybind11} ${headers})
  target_link_libraries(${target} PRIVATE ReshardShared ${CMAKE_DL_LIBS})
  target_compile_options(${target} PRIVATE -O1)
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden
    PREFIX "" OUTPUT_NAME _C SUFFIX ${suffix}
    LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH $ORIGIN/lib)
  install(TARGETS ${target} DESTINATION reshard ${in_package})
endfunction()

# Beside each layer is a record of the torch that it is for.
function(reshard_add_layer target torch)
  set(script ${CMAKE_CURRENT_SOURCE_DIR}/reshard/libtorch/_identity.py)
  reshard_ask_python(identity ${Python_EXECUTABLE} ${script} ${torch})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script} ${torch}/version.py)
  string(JSON version GET "${identity}" version)
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" series ${version})
  set(record ${package}/lib/libreshard_torch_${series}.json)
  file(WRITE ${record} "${identity}\n")
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE ReshardShared ${CMAKE_DL_LIBS})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME reshard_torch_${series}
    LIBRARY_OUTPUT_DIRECTORY ${package}/lib INSTALL_RPATH $ORIGIN)
  install(TARGETS ${target} DESTINATION reshard/lib ${in_package})
  install(FILES ${record} DESTINATION reshard/lib ${in_package})
endfunction()

# For any other torch, the package builds the layer from these on first use.
file(GLOB layer_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/runtime/torch/*.cpp)
string(REPLACE "${PROJECT_SOURCE_DIR}/" "" from_the_top "${layer_sources}")
reshard_install_sources(reshard/src "${from_the_top}" ${in_package})

if(RESHARD_TOOLCHAIN)
  include(${PROJECT_SOURCE_DIR}/tools/package/Contents.cmake)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
reshard_add_module(_C ${Python_EXECUTABLE})
# A LibTorch that is not part of a Python package has no version.py.
if(LibTorch_FOUND AND EXISTS ${LibTorch_ROOT}/version.py)
  reshard_add_layer(ReshardLayer ${LibTorch_ROOT}
    ../torch/Layer.cpp $<TARGET_OBJECTS:ReshardTorchObjects>)
  target_link_libraries(ReshardLayer PRIVATE LibTorch::LibTorch)
  target_compile_options(ReshardLayer PRIVATE -O1)
endif()

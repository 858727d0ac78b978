find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# pybind11 is the copy among torch's headers, so that torch's own objects can be passed in.
Python_add_library(_C MODULE WITH_SOABI
  bindings/ExecutorBindings.cpp
  bindings/MemoryBindings.cpp
  bindings/Module.cpp
  bindings/PlanBindings.cpp)
target_link_libraries(_C PRIVATE
  ReshardTorch ${LibTorch_LIBRARY_DIR}/libtorch_python.so)
target_compile_options(_C PRIVATE -O1)
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS _C DESTINATION reshard COMPONENT python EXCLUDE_FROM_ALL)

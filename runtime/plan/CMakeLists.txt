add_library(ReshardPlan STATIC
  Box.cpp
  DType.cpp
  Layouts.cpp
  RankSets.cpp
  Slices.cpp)

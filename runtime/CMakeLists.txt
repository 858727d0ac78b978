add_subdirectory(plan)

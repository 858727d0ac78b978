cmake_minimum_required(VERSION 3.25)
project(sync LANGUAGES CXX)

find_package(reshard 0.1 REQUIRED)
add_executable(sync Sync.cpp)
target_link_libraries(sync PRIVATE reshard::torch)

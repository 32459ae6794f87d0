# A project that knows towline only as an installed package.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C CXX)
find_package(towline 0.1 REQUIRED)
add_executable(messaging ../../../examples/messaging.c)
target_link_libraries(messaging PRIVATE towline::towline)
add_executable(greeting greeting.cpp)
target_link_libraries(greeting PRIVATE towline::towline)

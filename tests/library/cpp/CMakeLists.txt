cmake_minimum_required(VERSION 3.13)
project(first_calls CXX)

find_package(cyloss 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(first_calls first_calls.cpp)
target_link_libraries(first_calls PRIVATE cyloss::cyloss Threads::Threads)

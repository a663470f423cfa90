cmake_minimum_required(VERSION 3.25)
project(packed_attention LANGUAGES CXX)

find_package(clearhead 0.1 REQUIRED)

add_executable(packed_attention packed_attention.cpp)
target_link_libraries(packed_attention PRIVATE clearhead::clearhead)

cmake_minimum_required(VERSION 3.18)
project(tutorial LANGUAGES CUDA)

add_subdirectory(exported)
add_executable(with_cmake main.cu)
target_link_libraries(with_cmake PRIVATE unit_rows)

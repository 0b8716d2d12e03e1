cmake_minimum_required(VERSION 3.16)
project(consumer C)
find_package(onnxifi 0.1 REQUIRED)

add_executable(with_shared relu.c)
target_link_libraries(with_shared PRIVATE onnxifi::onnxifi)
add_executable(with_static relu.c)
target_link_libraries(with_static PRIVATE onnxifi::static)

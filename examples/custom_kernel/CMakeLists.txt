# Also builds alone, against an installed hotforge: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(custom_kernel_example LANGUAGES CXX)

if(NOT TARGET hotforge::hotforge)
  find_package(hotforge REQUIRED)
endif()
find_package(CUDAToolkit REQUIRED)

add_executable(custom_kernel_example main.cpp)
target_link_libraries(custom_kernel_example PRIVATE hotforge::hotforge CUDA::cudart_static)

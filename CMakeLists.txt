cmake_minimum_required(VERSION 3.25)
project(hotforge VERSION 0.2.0 LANGUAGES CXX)

option(HOTFORGE_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
include(GNUInstallDirs)
set(CMAKE_INSTALL_RPATH $ORIGIN $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
# Device headers, which the host compiles too, carry `#pragma unroll`.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas)

find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)
find_library(HOTFORGE_XXHASH libxxhash.a REQUIRED)
# The second suffix is that of NVIDIA's wheels, under a site-packages folder in CMAKE_PREFIX_PATH.
find_path(HOTFORGE_CUDA_INCLUDE cuda.h HINTS ENV CUDA_HOME PATHS /usr/local/cuda
          PATH_SUFFIXES include nvidia/cu13/include REQUIRED)

find_path(HOTFORGE_FMT_INCLUDE fmt/format-inl.h REQUIRED)
add_library(hotforge_fmt STATIC cmake/fmt.cpp)
target_include_directories(hotforge_fmt SYSTEM PUBLIC ${HOTFORGE_FMT_INCLUDE})

include(cmake/bundle.cmake)
include(cmake/layer.cmake)
foreach(layer base driver jit cache framework tuner runtime ops cli)
  add_subdirectory(${layer})
endforeach()
include(cmake/install.cmake)

add_subdirectory(python)

if(HOTFORGE_TESTS)
  add_subdirectory(examples)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(tests)
  # The only parts of the tree that need a CUDA toolkit.
  find_package(CUDAToolkit QUIET)
  if(TARGET CUDA::cudart_static)
    add_subdirectory(examples/cuda_runtime)
    hotforge_bundle(cuda_runtime_example)
    add_test(NAME example.cuda_runtime COMMAND cuda_runtime_example)
    add_subdirectory(examples/custom_kernel)
    hotforge_bundle(custom_kernel_example)
    add_test(NAME example.custom_kernel
             COMMAND custom_kernel_example ${PROJECT_SOURCE_DIR}/examples/custom_kernel/workload.json)
    set_tests_properties(example.cuda_runtime example.custom_kernel PROPERTIES SKIP_RETURN_CODE 77)
  endif()
endif()

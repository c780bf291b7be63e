hotforge_tests(runtime_gpu attention_harness ${CMAKE_DL_LIBS})
target_include_directories(runtime_gpu_tests SYSTEM PRIVATE ${HOTFORGE_CUDA_INCLUDE})
hotforge_bundle(runtime_gpu_tests)

# These tests take, or count, all of the GPU's memory.
set(alone ${CMAKE_CURRENT_BINARY_DIR}/alone.cmake)
file(WRITE ${alone} [[
list(FILTER runtime_gpu_tests_TESTS INCLUDE REGEX Alone)
if(runtime_gpu_tests_TESTS)
  set_tests_properties(${runtime_gpu_tests_TESTS} PROPERTIES RUN_SERIAL ON)
endif()
]])
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${alone})

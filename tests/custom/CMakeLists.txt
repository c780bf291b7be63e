hotforge_tests(custom hotforge_all fake_driver)
target_compile_definitions(custom_tests PRIVATE CUDA_INCLUDE="${HOTFORGE_CUDA_INCLUDE}")

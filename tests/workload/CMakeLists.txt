hotforge_tests(workload hotforge_all fake_driver)
target_compile_definitions(workload_tests PRIVATE SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")

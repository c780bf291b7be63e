hotforge_tests(cli hotforge_all fake_driver)
add_dependencies(cli_tests hotforge_program batches_bench)
target_compile_definitions(cli_tests PRIVATE PROGRAM="$<TARGET_FILE:hotforge_program>"
                           BATCHES_PROGRAM="$<TARGET_FILE:batches_bench>" SOURCE_FOLDER="${PROJECT_SOURCE_DIR}"
                           SHARED_CACHE="${CMAKE_CURRENT_BINARY_DIR}/candidates.db")

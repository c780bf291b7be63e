hotforge_tests(cache hotforge_cache)
target_include_directories(cache_tests PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(cache_tests PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}")

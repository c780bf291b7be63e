hotforge_tests(base hotforge_base nlohmann_json::nlohmann_json)
target_include_directories(base_tests PRIVATE ${PROJECT_SOURCE_DIR})

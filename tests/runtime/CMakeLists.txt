add_library(toy_operation STATIC toy/toy.cpp)
target_link_libraries(toy_operation PUBLIC hotforge_all fake_driver)
add_executable(toy_client toy/client.cpp)
target_link_libraries(toy_client PRIVATE toy_operation)

hotforge_tests(runtime toy_operation)
add_dependencies(runtime_tests toy_client)
target_compile_definitions(runtime_tests PRIVATE TOY_CLIENT="$<TARGET_FILE:toy_client>"
                                                 TEMPLATES_FOLDER="${PROJECT_SOURCE_DIR}/templates")

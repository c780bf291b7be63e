find_package(CLI11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(hotforge_program ${sources})
set_target_properties(hotforge_program PROPERTIES OUTPUT_NAME hotforge)
target_link_libraries(hotforge_program PRIVATE hotforge CLI11::CLI11 hotforge_fmt nlohmann_json::nlohmann_json)
# The work happens in the library, and CLI11 takes long to optimise.
target_compile_options(hotforge_program PRIVATE -O0)
target_compile_definitions(hotforge_program PRIVATE HOTFORGE_VERSION="${PROJECT_VERSION}")
hotforge_bundle(hotforge_program hotforge)

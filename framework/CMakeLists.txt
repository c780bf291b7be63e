hotforge_layer(framework PUBLIC hotforge_base hotforge_driver hotforge_jit nlohmann_json::nlohmann_json)
# The host reads the device headers that hold parameters, layouts and index maths.
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/templates ${PROJECT_BINARY_DIR}/layers/framework/templates SYMBOLIC)

file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/templates/*.cuh)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=embedded.cpp -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${device_headers} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
target_sources(hotforge_framework PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)

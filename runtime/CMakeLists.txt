hotforge_layer(runtime PUBLIC hotforge_tuner)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS workload/model/types.json)
file(READ workload/model/types.json model_types)
configure_file(workload/model/types_text.cpp.in types_text.cpp @ONLY)
target_sources(hotforge_runtime PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/types_text.cpp)

hotforge_layer(base PUBLIC hotforge_fmt Threads::Threads PRIVATE ${HOTFORGE_XXHASH})
target_include_directories(hotforge_base PUBLIC ${PROJECT_SOURCE_DIR}/include)

hotforge_layer(ops PUBLIC hotforge_runtime)

# Every layer, for tests and benchmarks. Operations register themselves, so no symbol would pull them in.
add_library(hotforge_all INTERFACE)
target_link_libraries(hotforge_all INTERFACE $<LINK_LIBRARY:WHOLE_ARCHIVE,hotforge_ops>)

# What users link. exports.map keeps the symbols of SQLite, zstd and xxHash inside, away from the user's own copies.
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
set(layers base driver jit cache framework tuner runtime ops)
list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:hotforge_\\0>" OUTPUT_VARIABLE objects)
add_library(hotforge SHARED ${objects})
add_library(hotforge::hotforge ALIAS hotforge)
target_link_libraries(hotforge PRIVATE hotforge_runtime)
target_include_directories(hotforge PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(hotforge PUBLIC cxx_std_20)
target_link_options(hotforge PRIVATE LINKER:--version-script=${exports})
set_target_properties(hotforge PROPERTIES LINKER_LANGUAGE CXX LINK_DEPENDS ${exports})

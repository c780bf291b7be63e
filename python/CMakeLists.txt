if(NOT PROJECT_IS_TOP_LEVEL)
  return()
elseif(NOT SKBUILD AND NOT nanobind_DIR)
  message(STATUS "Not building the Python package; to build it, set nanobind_DIR")
  return()
endif()
# Left to itself, FindPython keeps the old headers when a build folder is given another interpreter.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_path('include'), end='')"
                OUTPUT_VARIABLE Python_INCLUDE_DIR COMMAND_ERROR_IS_FATAL ANY)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# The build tree holds an importable package: PYTHONPATH=build/python.
set(package ${CMAKE_CURRENT_BINARY_DIR}/hotforge)
file(MAKE_DIRECTORY ${package})
file(GLOB entries ${package}/*)
foreach(entry IN LISTS entries)
  if(NOT EXISTS ${entry})
    file(REMOVE ${entry})  # A link to a file that has gone.
  endif()
endforeach()
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/hotforge hotforge/*)
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/hotforge/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
file(CREATE_LINK ../../hotforge ${package}/hotforge SYMBOLIC)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/hotforge_plugin ${package}_plugin SYMBOLIC)

# Engines find the plugin by the wheel's entry points, so the build tree and the bundle declare them too.
set(metadata ${package}-${PROJECT_VERSION}.dist-info)
set(entry_point [[entry-points\."([^"]+)"\.hotforge = "([^"]+)"]])
file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml entry_points REGEX ${entry_point})
list(TRANSFORM entry_points REPLACE ${entry_point} "[\\1]\nhotforge = \\2\n")
file(WRITE ${metadata}/entry_points.txt ${entry_points})
file(WRITE ${metadata}/METADATA "Name: hotforge\nVersion: ${PROJECT_VERSION}\n")

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(hotforge_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(hotforge_python PRIVATE hotforge hotforge_driver hotforge_fmt nlohmann_json::nlohmann_json)
# The declarations' headers alone: their code is the library's.
target_include_directories(hotforge_python PRIVATE ${PROJECT_SOURCE_DIR})
add_dependencies(hotforge_python hotforge_program)
target_compile_definitions(hotforge_python PRIVATE HOTFORGE_VERSION="${PROJECT_VERSION}")
set_target_properties(hotforge_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package}
                                                 INSTALL_RPATH "$ORIGIN;$ORIGIN/../..")
# For the tests, which are configured in another folder.
set_target_properties(hotforge_python PROPERTIES INTERPRETER ${Python_EXECUTABLE})

set(generated ${package}/_operations.py ${package}/_native.pyi)
add_custom_command(OUTPUT ${package}/_operations.py DEPENDS generate.py hotforge_python hotforge VERBATIM
                   COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/generate.py ${package})
nanobind_add_stub(hotforge_stub MODULE _native OUTPUT ${package}/_native.pyi PYTHON_PATH ${package}
                  DEPENDS hotforge_python INCLUDE_PRIVATE)
add_custom_target(hotforge_package ALL DEPENDS ${package}/_operations.py)
add_dependencies(hotforge_package hotforge_stub)

hotforge_bundle(hotforge_python DESTINATION python/hotforge)
add_dependencies(bundle_contents hotforge_package)
install(DIRECTORY hotforge hotforge_plugin ${metadata} DESTINATION python COMPONENT bundle EXCLUDE_FROM_ALL
        PATTERN __pycache__ EXCLUDE)
install(FILES ${package}/hotforge ${generated} DESTINATION python/hotforge COMPONENT bundle EXCLUDE_FROM_ALL)

# A wheel carries the library and the program inside the package, and needs no system package.
install(TARGETS hotforge_python hotforge hotforge_program DESTINATION hotforge COMPONENT wheel EXCLUDE_FROM_ALL)
install(FILES ${generated} DESTINATION hotforge COMPONENT wheel EXCLUDE_FROM_ALL)

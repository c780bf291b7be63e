# The `bundle` install component: one flat folder that runs the GPU tests and benchmarks on another machine.
add_custom_target(bundle_contents)

# Adds programs and libraries to the bundle, under DESTINATION if that is given.
function(hotforge_bundle)
  cmake_parse_arguments(arg "" DESTINATION "" ${ARGN})
  install(TARGETS ${arg_UNPARSED_ARGUMENTS} DESTINATION ./${arg_DESTINATION} COMPONENT bundle EXCLUDE_FROM_ALL)
  add_dependencies(bundle_contents ${arg_UNPARSED_ARGUMENTS})
endfunction()

# Installs the one dependency that may be a shared library, under the name by which it is loaded.
function(hotforge_install_fmt)
  get_target_property(type fmt::fmt TYPE)
  if(PROJECT_IS_TOP_LEVEL AND type STREQUAL SHARED_LIBRARY)
    install(PROGRAMS $<TARGET_FILE:fmt::fmt> RENAME $<TARGET_SONAME_FILE_NAME:fmt::fmt> ${ARGN})
  endif()
endfunction()

hotforge_install_fmt(DESTINATION . COMPONENT bundle EXCLUDE_FROM_ALL)
install(FILES pyproject.toml DESTINATION . COMPONENT bundle EXCLUDE_FROM_ALL)
install(DIRECTORY bench examples DESTINATION . USE_SOURCE_PERMISSIONS COMPONENT bundle EXCLUDE_FROM_ALL
        FILES_MATCHING PATTERN *.py PATTERN *.json PATTERN *.sh PATTERN *.cu PATTERN __pycache__ EXCLUDE)

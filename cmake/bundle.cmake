# The `bundle` install component: one flat folder that runs the GPU tests and benchmarks on another machine.
add_custom_target(bundle_contents)

# Adds programs and libraries to the bundle, under DESTINATION if that is given.
function(hotforge_bundle)
  cmake_parse_arguments(arg "" DESTINATION "" ${ARGN})
  install(TARGETS ${arg_UNPARSED_ARGUMENTS} DESTINATION ./${arg_DESTINATION} COMPONENT bundle EXCLUDE_FROM_ALL)
  add_dependencies(bundle_contents ${arg_UNPARSED_ARGUMENTS})
endfunction()

install(FILES pyproject.toml DESTINATION . COMPONENT bundle EXCLUDE_FROM_ALL)
install(DIRECTORY bench examples DESTINATION . USE_SOURCE_PERMISSIONS COMPONENT bundle EXCLUDE_FROM_ALL
        FILES_MATCHING PATTERN *.py PATTERN *.json PATTERN *.sh PATTERN *.cu PATTERN __pycache__ EXCLUDE)

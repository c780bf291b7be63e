if(NOT TARGET hotforge_python)
  return()
endif()
get_target_property(python hotforge_python INTERPRETER)
set(environment PYTHONPATH=${PROJECT_BINARY_DIR}/python FAKE_DRIVER=${PROJECT_BINARY_DIR}/fake_driver
                HOTFORGE_CACHE=${CMAKE_CURRENT_BINARY_DIR}/cache.db OMP_NUM_THREADS=1)

file(GLOB files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  cmake_path(GET file STEM name)
  add_test(NAME python.${name} COMMAND ${python} -m pytest -q -p no:cacheprovider ${file}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # pytest exits with 5 when a whole file skips itself, as the GPU ones do.
  set_tests_properties(python.${name} PROPERTIES ENVIRONMENT "${environment}" SKIP_RETURN_CODE 5 TIMEOUT 600)
endforeach()

install(DIRECTORY . DESTINATION tests/python COMPONENT bundle EXCLUDE_FROM_ALL
        FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)

if(NOT TARGET hotforge_python)
  return()
endif()
get_target_property(python hotforge_python INTERPRETER)
set(environment PROGRAM=$<TARGET_FILE:hotforge_program> FAKE_DRIVER=${PROJECT_BINARY_DIR}/fake_driver
                PYTHONPATH=${PROJECT_BINARY_DIR}/python:${PROJECT_SOURCE_DIR}/tests/python OMP_NUM_THREADS=1
                CXX=${CMAKE_CXX_COMPILER})

add_test(NAME docs.manual COMMAND ${python} -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(docs.manual PROPERTIES TIMEOUT 600 COST 40 ENVIRONMENT "${environment}")

if(NOT TARGET hotforge_python)
  return()
endif()
get_target_property(python hotforge_python INTERPRETER)
set(environment PROGRAM=$<TARGET_FILE:hotforge_program> PYTHONPATH=${PROJECT_BINARY_DIR}/python
                FAKE_DRIVER=${PROJECT_BINARY_DIR}/fake_driver WHEELS=${CMAKE_CURRENT_BINARY_DIR}/wheels)

# These fetch other releases of NVRTC with pip, once. `ctest -LE nvrtc` leaves them out.
add_test(NAME nvrtc.releases COMMAND ${python} -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(nvrtc.releases PROPERTIES LABELS nvrtc TIMEOUT 1200 COST 90 ENVIRONMENT "${environment}")

# Each NAME.cpp here is a program, NAME_bench, which may use every layer.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name}_bench ${source})
  target_link_libraries(${name}_bench PRIVATE hotforge_all)
  hotforge_bundle(${name}_bench)
endforeach()

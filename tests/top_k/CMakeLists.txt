add_library(top_k_harness STATIC harness/instance.cpp)
target_link_libraries(top_k_harness PUBLIC test_support)

add_library(top_k_model STATIC harness/machine.cpp harness/model.cpp)
target_link_libraries(top_k_model PUBLIC test_support)

hotforge_tests(top_k top_k_harness top_k_model fake_driver)

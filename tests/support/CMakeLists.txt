# What the operations' tests share.
add_library(test_support STATIC arena.cpp gpu.cpp)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC hotforge_all GTest::gtest)

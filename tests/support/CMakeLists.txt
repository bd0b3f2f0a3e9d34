add_library(berth_test_support STATIC test_device.cc run_shared.cc)
target_include_directories(berth_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(berth_test_support PRIVATE -O1)
target_link_libraries(berth_test_support PUBLIC berth PRIVATE fmt::fmt)

berth_test(support SOURCES test_device_test.cc LIBRARIES berth_test_support)

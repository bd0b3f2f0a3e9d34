berth_test(placement LIBRARIES berth_test_support)
# For the search for NVIDIA cards, which the tests point at folders of their own.
target_include_directories(placement_test PRIVATE ${PROJECT_SOURCE_DIR}/placement)

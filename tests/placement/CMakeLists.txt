berth_test(placement)
# For the search for NVIDIA cards, which the tests point at folders of their own.
target_include_directories(placement_test PRIVATE ${PROJECT_SOURCE_DIR}/placement)

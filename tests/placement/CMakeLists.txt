find_package(nlohmann_json 3 REQUIRED)

berth_test(placement LIBRARIES berth_test_support nlohmann_json::nlohmann_json)
# For the search for NVIDIA cards, which the tests point at folders of their own.
target_include_directories(placement_test PRIVATE ${PROJECT_SOURCE_DIR}/placement)

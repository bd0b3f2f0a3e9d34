berth_test(predict LIBRARIES berth::detect berth_test_support)

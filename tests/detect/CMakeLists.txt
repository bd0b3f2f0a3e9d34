berth_test(detect LIBRARIES berth::detect berth_test_support)

berth_test(core LIBRARIES berth_test_support)

berth_test(detect LIBRARIES berth::detect)

berth_test(detect LIBRARIES berth::detect berth_test_support)

add_subdirectory(parity)
add_subdirectory(predict)
add_subdirectory(trainer)
add_subdirectory(weights)

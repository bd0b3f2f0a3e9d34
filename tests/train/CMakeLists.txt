berth_test(train)

berth_test(core SOURCES autograd_test.cc LIBRARIES berth_test_support)
# A program of its own, as it splits the CPU before anything else uses it.
berth_test(eviction SOURCES eviction_test.cc)

find_package(Eigen3 3.4 REQUIRED NO_MODULE)

berth_test(core SOURCES assignment_test.cc autograd_test.cc edges_test.cc in_place_test.cc LIBRARIES berth_test_support Eigen3::Eigen)
# A program of its own, as it splits the CPU before anything else uses it.
berth_test(eviction SOURCES eviction_test.cc)

add_subdirectory(capture)
add_subdirectory(ops)

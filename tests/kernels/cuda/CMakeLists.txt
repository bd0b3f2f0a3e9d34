if(NOT TARGET berth_cuda)
  message(STATUS "No CUDA tests: the CUDA back end is not built")
  return()
endif()

# Loads the module afresh, under whatever library path a test gives it.
add_executable(cuda_discover discover.cc)
target_link_libraries(cuda_discover PRIVATE berth)

file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
berth_test(cuda SOURCES ${sources} LIBRARIES berth_cuda_emulation berth::detect)
add_dependencies(cuda_test cuda_discover)

add_subdirectory(attention)
add_subdirectory(fake)
add_subdirectory(fused)

# The op table's GPU rows, on the emulated device.
add_executable(emulated_ops emulate_as_gpu.cc $<TARGET_OBJECTS:ops_test>)
target_link_libraries(emulated_ops PRIVATE berth_cuda_emulation berth_test_support GTest::gmock GTest::gtest_main)
add_dependencies(emulated_ops ops_test)
add_test(NAME cuda_ops COMMAND emulated_ops --gtest_brief=1 --gtest_filter=*/Gpu)

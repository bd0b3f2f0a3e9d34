# Linked to the allocator alone, which proves that it stands alone and keeps sanitizer builds short.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(allocator_test ${sources})
target_link_libraries(allocator_test PRIVATE berth::allocator GTest::gmock GTest::gtest_main)
target_compile_options(allocator_test PRIVATE -O0)
add_test(NAME allocator COMMAND allocator_test --gtest_brief=1)

set(replay berth_cli replay ${CMAKE_CURRENT_SOURCE_DIR}/gap.csv --json)
add_test(NAME replay_fits COMMAND ${replay} memory_limit=12MiB)
add_test(NAME replay_fails COMMAND ${replay} memory_limit=11MiB)
set_tests_properties(replay_fits PROPERTIES
  PASS_REGULAR_EXPRESSION "reserved_bytes.:12582912,.smallest_limit_bytes.:12582912,.remaps.:1")
set_tests_properties(replay_fails PROPERTIES PASS_REGULAR_EXPRESSION "line 5.*memory_limit=12582912.*exit_code.:4")

if(TARGET berth_cuda)
  # Already loaded under NVML's name, it is what dlopen finds.
  add_library(mock_nvml SHARED gpu/mock_nvml.cc)
  set_target_properties(mock_nvml PROPERTIES
    OUTPUT_NAME nvidia-ml SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  get_target_property(runtime berth_cuda SHARED_RUNTIME)
  berth_test(device_memory SOURCES gpu/device_memory_test.cc
             LIBRARIES -Wl,--no-as-needed ${runtime} -Wl,--as-needed berth_cuda_parts mock_nvml)
  # The old kind of search path comes before LD_LIBRARY_PATH, where a GPU host may have the real NVML.
  target_link_options(device_memory_test PRIVATE LINKER:--disable-new-dtags)
endif()

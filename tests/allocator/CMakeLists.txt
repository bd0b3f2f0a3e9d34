# Linked to the allocator alone, which proves that it stands alone and keeps sanitizer builds short.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(allocator_test ${sources})
target_link_libraries(allocator_test PRIVATE berth::allocator GTest::gmock GTest::gtest_main)
target_compile_options(allocator_test PRIVATE -O0)
add_test(NAME allocator COMMAND allocator_test --gtest_brief=1)

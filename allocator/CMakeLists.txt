berth_layer(allocator)

# For programs that want the allocator and nothing else. Link this or berth::berth, never both.
add_library(berth_allocator_alone STATIC EXCLUDE_FROM_ALL $<TARGET_OBJECTS:berth_allocator>)
add_library(berth::allocator ALIAS berth_allocator_alone)
set_target_properties(berth_allocator_alone PROPERTIES OUTPUT_NAME berth_allocator LINKER_LANGUAGE CXX)
target_compile_features(berth_allocator_alone PUBLIC cxx_std_20)
target_include_directories(berth_allocator_alone PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(berth_allocator_alone PRIVATE fmt::fmt Threads::Threads)

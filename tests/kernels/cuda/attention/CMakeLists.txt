# Already loaded under the driver's name, it is what cuDNN's dlopen finds.
add_library(fake_code_loader SHARED fake_code_loader.cc)
set_target_properties(fake_code_loader PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)

berth_test(cuda_attention_planning SOURCES planning_test.cc
           LIBRARIES -Wl,--no-as-needed fake_code_loader -Wl,--as-needed berth_cuda_parts)
# The old kind of search path comes before LD_LIBRARY_PATH, where a GPU host may have the real driver.
target_link_options(cuda_attention_planning_test PRIVATE LINKER:--disable-new-dtags)

# Kept out of bin/ and lib/, which are packed for other machines.
set_target_properties(fake_code_loader PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set_target_properties(cuda_attention_planning_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

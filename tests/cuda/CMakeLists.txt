if(NOT TARGET berth_cuda)
  message(STATUS "No CUDA tests: the CUDA back end is not built")
  return()
endif()

# Loads the module afresh, under whatever library path a test gives it.
add_executable(cuda_discover discover.cc)
target_link_libraries(cuda_discover PRIVATE berth)

file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
berth_test(cuda SOURCES ${sources} host_grid.cc LIBRARIES berth_cuda_parts)
add_dependencies(cuda_test cuda_discover)
# A misaligned vector access is a fault on a GPU, so it is made one here too.
target_compile_options(cuda_test PRIVATE -fsanitize=alignment -fsanitize-undefined-trap-on-error)
get_target_property(stub berth_cuda DRIVER_STUB)
target_compile_definitions(cuda_test PRIVATE BERTH_DRIVER_STUB="${stub}")

# The shared runtime comes first, so that the mock's definitions do not collide with the static one's.
get_target_property(runtime berth_cuda SHARED_RUNTIME)
berth_test(cuda_mock SOURCES mock_cards.cc ${PROJECT_SOURCE_DIR}/kernels/cuda/platform.cc
           LIBRARIES -Wl,--no-as-needed ${runtime} -Wl,--as-needed berth_cuda_parts -Wl,--wrap=cudnnBackendSetAttribute)

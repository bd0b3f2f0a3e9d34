# The shared runtime supplies what the fake does not, and keeps the static one out.
get_target_property(runtime berth_cuda SHARED_RUNTIME)
set(over_the_fake -Wl,--no-as-needed fake_server ${runtime} -Wl,--as-needed berth_cuda_parts)

berth_test(cuda_memory SOURCES device_memory_test.cc LIBRARIES ${over_the_fake})
berth_test(cuda_backend SOURCES backend_test.cc $<TARGET_OBJECTS:berth_cuda_platform>
           LIBRARIES ${over_the_fake} -Wl,--wrap=cudnnBackendSetAttribute)
berth_test(cuda_tuning SOURCES tuning_test.cc $<TARGET_OBJECTS:berth_cuda_platform> LIBRARIES ${over_the_fake})
berth_test(cuda_malloc SOURCES c_api_test.cc $<TARGET_OBJECTS:berth_malloc_objects>
           LIBRARIES berth_fresh_process ${over_the_fake})
set_target_properties(cuda_malloc_test PROPERTIES ENABLE_EXPORTS ON)
# The old kind of search path comes before LD_LIBRARY_PATH, where a GPU host may have the real NVML.
foreach(test cuda_memory_test cuda_backend_test cuda_tuning_test cuda_malloc_test)
  target_link_options(${test} PRIVATE LINKER:--disable-new-dtags)
endforeach()

# The module's own objects, linked again, since nothing can come between it and its static runtime.
add_library(cuda_over_fake MODULE $<TARGET_OBJECTS:berth_cuda_platform>)
target_link_libraries(cuda_over_fake PRIVATE berth_seam_version ${over_the_fake})
# For frameworks.py.
add_library(malloc_over_fake MODULE EXCLUDE_FROM_ALL $<TARGET_OBJECTS:berth_malloc_objects> torch_runtime.cc)
target_link_libraries(malloc_over_fake PRIVATE ${over_the_fake})
# Already loaded under the driver's name, it is what PyTorch's dlopen finds.
target_link_options(malloc_over_fake PRIVATE LINKER:-soname,libcuda.so.1)

find_package(nlohmann_json 3 REQUIRED)
berth_test(cuda_server SOURCES server_test.cc run_test.cc LIBRARIES nlohmann_json::nlohmann_json)
add_dependencies(cuda_server_test berth_cli cuda_over_fake)
target_include_directories(cuda_server_test SYSTEM PRIVATE $<TARGET_PROPERTY:berth_cuda_parts,INTERFACE_INCLUDE_DIRECTORIES>)
get_target_property(stub berth_cuda DRIVER_STUB)
target_compile_definitions(cuda_server_test PRIVATE BERTH_COMMAND="$<TARGET_FILE:berth_cli>"
  BERTH_LIBRARY="$<TARGET_FILE:berth>" BERTH_FAKE_SERVER="$<TARGET_FILE:fake_server>"
  BERTH_FAKED_MODULE="$<TARGET_FILE:cuda_over_fake>" BERTH_DRIVER_STUB="${stub}")

# Kept out of bin/ and lib/, which are packed for other machines.
set_target_properties(cuda_over_fake malloc_over_fake PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set_target_properties(cuda_server_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

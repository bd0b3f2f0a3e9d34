find_package(benchmark REQUIRED)

# Each bench/NAME.cc is the program NAME_bench.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  add_executable(${name}_bench ${source})
  target_link_libraries(${name}_bench PRIVATE berth::detect fmt::fmt benchmark::benchmark)
endforeach()

add_subdirectory(peers)
if(TARGET berth_cuda)
  add_subdirectory(timeline)
endif()

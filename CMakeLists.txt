cmake_minimum_required(VERSION 3.22)
project(berth VERSION 0.1.0 LANGUAGES CXX)

option(BERTH_CUDA "Build the CUDA back end if the toolkit and cuDNN are found" ON)
option(BERTH_ALL_CPUS "Build CPU kernels for every instruction set, not only this machine's" ON)
option(BERTH_DEVELOPER "Build the tests, benchmarks and examples" ${PROJECT_IS_TOP_LEVEL})
option(BERTH_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-fno-semantic-interposition>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${BERTH_WERROR}>>:-Werror>")

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
include(cmake/layers.cmake)

add_library(berth SHARED)
target_compile_features(berth PUBLIC cxx_std_20)
# Linking this also builds the back ends, which the library opens at run time.
add_library(berth_runtime INTERFACE)
target_link_libraries(berth_runtime INTERFACE berth)
add_dependencies(berth_runtime berth_backends)
add_library(berth::berth ALIAS berth_runtime)
foreach(layer allocator kernels placement core train)
  add_subdirectory(${layer})
endforeach()
add_subdirectory(detect)
add_subdirectory(cli)

if(BERTH_DEVELOPER)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()

cmake_minimum_required(VERSION 3.22)
project(berth VERSION 0.1.0 DESCRIPTION "A C++20 training runtime for shared GPU servers" LANGUAGES CXX)

include(CMakeDependentOption)
option(BERTH_CUDA "Build the CUDA back end if the toolkit and cuDNN are found" ON)
option(BERTH_RANKS "Build the modules for several ranks if MPI and NCCL are found" ${PROJECT_IS_TOP_LEVEL})
option(BERTH_ALL_CPUS "Build CPU kernels for every instruction set, not only this machine's" ON)
option(BERTH_ALL_GPUS "Build CUDA kernels for every architecture, not only this machine's cards" ON)
option(BERTH_DETECT "Offer berth::detect, and at the top level the berth command" ON)
option(BERTH_INSTALL "Add Berth to what cmake --install installs" ${PROJECT_IS_TOP_LEVEL})
option(BERTH_WERROR "Treat compiler warnings as errors" OFF)
cmake_dependent_option(BERTH_PYTHON "Build the Python package, for pip or scripts/wheel" OFF
  "PROJECT_IS_TOP_LEVEL;BERTH_DETECT;BERTH_INSTALL" OFF)
cmake_dependent_option(BERTH_DEVELOPER "Build the tests, benchmarks and examples" ON
  "PROJECT_IS_TOP_LEVEL;BERTH_DETECT" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
if(NOT PROJECT_IS_TOP_LEVEL)
  # A parent's settings would hide the modules' entry points, rename their files, or mix the sources' private names.
  set(CMAKE_CXX_VISIBILITY_PRESET default)
  set(CMAKE_DEBUG_POSTFIX "")
  set(CMAKE_UNITY_BUILD OFF)
endif()
# CMake's default, no build type, would leave Berth unoptimised.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-fno-semantic-interposition>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${BERTH_WERROR}>>:-Werror>"
  "$<$<CONFIG:>:-O2>")
# For kernels and tests, where these checks take most of the compiler's time and add little to AddressSanitizer's.
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-fsanitize=address,undefined")
  set(fewer_sanitizers -fno-sanitize=null,alignment,pointer-overflow,object-size,vptr -fno-sanitize-address-use-after-scope)
endif()

# Private headers are included by their paths from here.
include_directories(${PROJECT_SOURCE_DIR})

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
include(cmake/precompiled.cmake)
include(cmake/layers.cmake)

berth_library(berth)
target_link_libraries(berth PRIVATE berth_seam_version)
# Linking this also builds the back ends, which the library opens at run time.
add_library(berth_with_backends INTERFACE)
target_link_libraries(berth_with_backends INTERFACE berth)
add_dependencies(berth_with_backends berth_backends)
add_library(berth::berth ALIAS berth_with_backends)
foreach(layer host allocator kernels placement runtime core train)
  add_subdirectory(${layer})
endforeach()

if(BERTH_DETECT AND PROJECT_IS_TOP_LEVEL)
  add_subdirectory(detect)
  add_subdirectory(cli)
elseif(BERTH_DETECT)
  add_subdirectory(detect EXCLUDE_FROM_ALL)
endif()

if(BERTH_INSTALL)
  include(cmake/install.cmake)
endif()

if(BERTH_PYTHON)
  add_subdirectory(python)
endif()

if(BERTH_DEVELOPER)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()

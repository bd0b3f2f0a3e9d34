if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(BERTH_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT BERTH_NVCC)
    message(STATUS "No CUDA back end: nvcc is neither on PATH nor in /usr/local/cuda/bin")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER ${BERTH_NVCC} CACHE FILEPATH "CUDA compiler")
else()
  set(BERTH_NVCC ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX})
  list(GET BERTH_NVCC 0 BERTH_NVCC)
endif()

# Asked of nvcc itself, since enabling the language is a fatal error with a toolkit that cannot be used.
execute_process(COMMAND ${BERTH_NVCC} --version OUTPUT_VARIABLE banner)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" banner "${banner}")
set(toolkit_version "${CMAKE_MATCH_1}")
if(NOT toolkit_version VERSION_GREATER_EQUAL 12)
  message(STATUS "No CUDA back end: ${BERTH_NVCC} is version ${toolkit_version}, and 12 or newer is needed")
  return()
endif()

file(REAL_PATH ${BERTH_NVCC} toolkit)
cmake_path(GET toolkit PARENT_PATH toolkit)
cmake_path(GET toolkit PARENT_PATH toolkit)
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDNN_ROOT} ENV CUDNN_ROOT ${toolkit} PATH_SUFFIXES include)
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 NAMES_PER_DIR
             HINTS ${CUDNN_ROOT} ENV CUDNN_ROOT ${toolkit} PATH_SUFFIXES lib64 lib)
set(cudnn_version 0)
if(CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY)
  file(READ ${CUDNN_INCLUDE_DIR}/cudnn_version.h cudnn_version)
  string(REGEX REPLACE ".*define CUDNN_MAJOR ([0-9]+).*define CUDNN_MINOR ([0-9]+).*" "\\1.\\2" cudnn_version
         "${cudnn_version}")
endif()
if(NOT cudnn_version VERSION_GREATER_EQUAL 9.8)
  message(STATUS "No CUDA back end: cuDNN 9.8 or newer was not found. Install it, or set CUDNN_ROOT to its folder")
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  include(${PROJECT_SOURCE_DIR}/cmake/cuda_architectures.cmake)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
message(STATUS "CUDA back end: toolkit ${toolkit_version}, cuDNN ${cudnn_version}, architectures ${CMAKE_CUDA_ARCHITECTURES}")

# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
berth_family_sources(families kernels/cuda/kernels/compile_family.cuh cu)
add_library(berth_cuda_kernels OBJECT ${families} ${sources})
set_target_properties(berth_cuda_kernels PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
target_include_directories(berth_cuda_kernels PRIVATE ../include ${PROJECT_SOURCE_DIR}/host/include)
target_compile_options(berth_cuda_kernels PRIVATE
  --expt-relaxed-constexpr -Xfatbin=-compress-all
  -Wno-deprecated-gpu-targets $<$<BOOL:${BERTH_WERROR}>:--Werror=all-warnings>)

# The fused convolutions are laid out to fit in registers, and a spill would cost much of their speed.
if(BERTH_WERROR)
  set_source_files_properties(fused/forward.cu fused/backward.cu PROPERTIES COMPILE_OPTIONS -Xptxas=-v)
  set_property(TARGET berth_cuda_kernels PROPERTY CUDA_COMPILER_LAUNCHER
               ${PROJECT_SOURCE_DIR}/cmake/refuse_spills ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()

# Everything but the module's entry point, so that tests and benchmarks can link the parts that they use.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/platform.cc)
file(GLOB malloc_sources CONFIGURE_DEPENDS malloc/*.cc)
list(REMOVE_ITEM sources ${malloc_sources})
add_library(berth_cuda_parts STATIC ${sources} $<TARGET_OBJECTS:berth_cuda_kernels>)
target_precompile_headers(berth_cuda_parts REUSE_FROM berth_library_headers)
target_include_directories(berth_cuda_parts SYSTEM PUBLIC ${CUDNN_INCLUDE_DIR})
# The runtime is static, so that its per-thread state is not the host program's. The driver is never linked.
target_link_libraries(berth_cuda_parts PUBLIC berth fmt::fmt CUDA::cudart_static CUDA::cublasLt ${CUDNN_LIBRARY})

add_library(berth_cuda_platform OBJECT platform.cc)
target_link_libraries(berth_cuda_platform PRIVATE berth_cuda_parts)
string(REGEX REPLACE "-real" "" architectures "${CMAKE_CUDA_ARCHITECTURES}")
list(JOIN architectures " " architectures)
target_compile_definitions(berth_cuda_platform PRIVATE BERTH_CUDA_ARCHITECTURES="${architectures}")

berth_backend_module(berth_cuda $<TARGET_OBJECTS:berth_cuda_platform>)
target_link_libraries(berth_cuda PRIVATE berth_cuda_parts)
# For the tests.
set_target_properties(berth_cuda PROPERTIES
  DRIVER_STUB ${CUDAToolkit_LIBRARY_DIR}/stubs/libcuda.so SHARED_RUNTIME ${CUDA_cudart_LIBRARY})

# The allocator's C interface. It takes only the device's memory from the parts, so it loads without cuDNN and cuBLAS.
add_library(berth_malloc_objects OBJECT ${malloc_sources})
target_precompile_headers(berth_malloc_objects REUSE_FROM berth_library_headers)
target_link_libraries(berth_malloc_objects PRIVATE berth_cuda_parts)
add_library(berth_malloc SHARED $<TARGET_OBJECTS:berth_malloc_objects>)
target_link_libraries(berth_malloc PRIVATE berth_cuda_parts)
target_link_options(berth_malloc PRIVATE LINKER:--as-needed LINKER:--no-undefined)
berth_exports(berth_malloc malloc.map)
add_dependencies(berth_backends berth_malloc)

# The records that it reads are those of CUDA 13.
find_package(CUDAToolkit 13 QUIET)
if(TARGET CUDA::cupti)
  add_library(berth_timeline MODULE timeline.cc)
  target_link_libraries(berth_timeline PRIVATE CUDA::cupti fmt::fmt)
endif()

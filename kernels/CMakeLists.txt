find_package(Eigen3 3.4 REQUIRED NO_MODULE)

berth_layer(kernels ABOVE allocator LIBRARIES Eigen3::Eigen ${CMAKE_DL_LIBS})
add_subdirectory(cpu)
if(BERTH_CUDA)
  add_subdirectory(cuda)
endif()

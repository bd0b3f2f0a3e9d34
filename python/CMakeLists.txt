# The install component `python` is the package as it lies in site-packages. It is in no other install or package.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind 3 CONFIG REQUIRED)

# In nanobind's split mode, one build serves every Python from 3.10 on.
file(GLOB sources CONFIGURE_DEPENDS binding/*.cc)
nanobind_add_module(berth_python ${sources} BACKEND_MODULE nanobind_backend NB_SUPPRESS_WARNINGS PROTECT_STACK)
berth_check_includes(berth_python)
set_target_properties(berth_python PROPERTIES OUTPUT_NAME _native)
target_link_libraries(berth_python PRIVATE berth_commands)
target_link_options(berth_python PRIVATE LINKER:--exclude-libs,ALL)
add_dependencies(berth_python berth_installed)

# berth_package_file(TARGET PATH RUN_PATH): installs TARGET's file as berth/PATH. Its libraries lie elsewhere than in
# other installs, so it gets a run path of its own.
function(berth_package_file target path run_path)
  install(CODE "
    set(file \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/berth/${path}\")
    get_filename_component(folder \"\${file}\" DIRECTORY)
    file(MAKE_DIRECTORY \"\${folder}\")
    execute_process(COMMAND \"${CMAKE_STRIP}\" -o \"\${file}\" \"$<TARGET_FILE:${target}>\" COMMAND_ERROR_IS_FATAL ANY)
    execute_process(COMMAND patchelf --set-rpath \"${run_path}\" \"\${file}\" COMMAND_ERROR_IS_FATAL ANY)"
    COMPONENT python EXCLUDE_FROM_ALL)
endfunction()

install(DIRECTORY berth DESTINATION . COMPONENT python EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE)
berth_package_file(berth_python $<TARGET_FILE_NAME:berth_python> $ORIGIN/lib)
berth_package_file(berth_cli bin/berth $ORIGIN/../lib)
foreach(library berth berth_detect)
  berth_package_file(${library} lib/$<TARGET_SONAME_FILE_NAME:${library}> $ORIGIN)
endforeach()

# NVIDIA's wheels come first, so that Berth and PyTorch load the same cuDNN. The folders of the build's own libraries
# come last. They serve an install from source, and auditwheel drops them from a wheel.
set(nvidia cu13 cublas cudnn nccl)
list(TRANSFORM nvidia REPLACE .+ $ORIGIN/../../nvidia/\\0/lib)
set(built_with "")
foreach(library ${CUDA_cublasLt_LIBRARY} ${CUDNN_LIBRARY} ${NCCL_LIBRARY} ${MPI_mpi_LIBRARY})
  cmake_path(GET library PARENT_PATH folder)
  list(APPEND built_with ${folder})
endforeach()
list(REMOVE_DUPLICATES built_with)
list(REMOVE_ITEM built_with "" ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
string(JOIN : run_path $ORIGIN ${nvidia} ${built_with})
foreach(module ${modules})
  berth_package_file(${module} lib/$<TARGET_FILE_NAME:${module}> $ORIGIN)
endforeach()
foreach(module ${optional_modules})
  berth_package_file(${module} lib/$<TARGET_FILE_NAME:${module}> ${run_path})
endforeach()

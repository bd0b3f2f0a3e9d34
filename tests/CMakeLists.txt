find_package(GTest REQUIRED)
add_compile_options(${fewer_sanitizers})
berth_precompiled(berth_test_headers OPTIONS -O0 -fPIE HEADERS <gtest/gtest.h> <gmock/gmock.h> LIBRARIES GTest::gmock)

# The tests that CI runs again under the sanitizers: the target unit_tests builds them, and they have the label `unit`.
set(unit_tests host allocator placement runtime ops core eviction capture train fit detect predict torch fuzz)
add_custom_target(unit_tests)

# The tests of code with several threads, which CI runs again under ThreadSanitizer. The target thread_tests builds
# them. Each entry is a program and its --gtest_filter, and becomes the test threads_PROGRAM in such a build.
set(threads_host *)
set(threads_allocator *)
set(threads_train Loader.*:Pipeline.*:Checkpoint.*)
set(threads_detect Batches.*:Validation.ReadsOnce*)
set(threads_capture *Capture.*:CaptureOn*)
set(threads_runs Runs.AnErrorLetsTheFilesUnderWayBeFinished)
add_custom_target(thread_tests)

# berth_run_test(NAME): CTest runs the GoogleTest program NAME_test.
function(berth_run_test name)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  if(name IN_LIST unit_tests)
    add_dependencies(unit_tests ${name}_test)
    set_tests_properties(${name} PROPERTIES LABELS unit)
  endif()
  if(DEFINED threads_${name} AND CMAKE_CXX_FLAGS_RELEASE MATCHES "-fsanitize=thread")
    add_dependencies(thread_tests ${name}_test)
    add_test(NAME threads_${name} COMMAND ${name}_test --gtest_brief=1 --gtest_filter=${threads_${name}})
    # A filter that matches nothing any more must not pass.
    set_tests_properties(threads_${name} PROPERTIES FAIL_REGULAR_EXPRESSION " 0 tests from 0 test suites ran")
  endif()
endfunction()

# berth_test(NAME [SOURCES ...] [LIBRARIES ...]): the program NAME_test, by default from all sources in the folder.
function(berth_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  if(NOT ARG_SOURCES)
    file(GLOB ARG_SOURCES CONFIGURE_DEPENDS *.cc)
  endif()
  add_executable(${name}_test ${ARG_SOURCES})
  target_compile_definitions(${name}_test PRIVATE BERTH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  if(TARGET berth_cuda)
    target_compile_definitions(${name}_test PRIVATE BERTH_TEST_HAS_CUDA)
  endif()
  # Tests spend their time in the library, and compile twice as fast without optimisation.
  target_compile_options(${name}_test PRIVATE -O0)
  target_precompile_headers(${name}_test REUSE_FROM berth_test_headers)
  target_link_libraries(${name}_test PRIVATE berth::berth fmt::fmt GTest::gmock GTest::gtest_main ${ARG_LIBRARIES})
  berth_run_test(${name})
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(folder ${folders})
  cmake_path(GET folder PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()

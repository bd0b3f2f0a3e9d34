berth_test(ops LIBRARIES berth_test_support)
# These do the arithmetic. The rows are left unoptimised, which keeps them quick to compile.
set_source_files_properties(check_row.cc layout.cc layer_reference.cc reference.cc selection_reference.cc
                            vision_reference.cc PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)

# With several CPU modules, the test above gets only the best that this processor can run.
list(LENGTH BERTH_CPU_INSTRUCTION_SETS modules)
if(modules GREATER 1)
  foreach(isa ${BERTH_CPU_INSTRUCTION_SETS})
    add_test(NAME ops_${isa} COMMAND ops_test --gtest_filter=OpTable.*/Cpu*)
    set_tests_properties(ops_${isa} PROPERTIES ENVIRONMENT "BERTH_CPU_ISA=${isa};BERTH_TEST_OTHER_ISA_ONLY=1"
                         SKIP_REGULAR_EXPRESSION "Instruction set skipped")
  endforeach()
endif()

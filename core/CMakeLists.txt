find_path(RANDOM123_INCLUDE_DIR Random123/philox.h REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)

berth_layer(core ABOVE runtime EXPORTS ops/nn/recurrence.h)
target_include_directories(berth_core SYSTEM PRIVATE ${RANDOM123_INCLUDE_DIR} ${DLPACK_INCLUDE_DIR})

# berth_family_sources(VARIABLE RUNNER EXTENSION)
#
# Generates the sources that compile the shared kernels for one back end, and lists them in VARIABLE. RUNNER is the
# header that defines BERTH_COMPILE_FAMILY(Family). A source holds a few families, since each pays for the compiler's
# start-up, and those that use an activation stand apart from those that do not.
function(berth_family_sources variable runner extension)
  set(unary Unary=elementwise/unary)
  set(elementwise Elementwise=elementwise/elementwise Dropout=elementwise/dropout Indexing=indexing/indexing)
  set(math Math=elementwise/math Integer=elementwise/integers Sequence=elementwise/sequences)
  set(arrays Scan=reduction/scan Sort=indexing/sorting Scatter=indexing/scatter Rearrange=indexing/rearrange
      GridSample=spatial/grid_sample)
  set(batch_norm BatchNorm=norm/batch_norm)
  set(reduction Reduction=reduction/reductions Softmax=reduction/softmax Normalization=norm/normalization
      Update=optim/update Recurrent=recurrent/cells)
  set(image Spatial=spatial/spatial Resample=spatial/resample Compose=vision/compose)
  set(detection Detection=vision/detection_loss Multibox=vision/multibox Nms=vision/nms)

  foreach(group unary elementwise math arrays batch_norm reduction image detection)
    list(TRANSFORM ${group} REPLACE ".*=(.*)" "#include \"kernels/shared/\\1.h\"\n" OUTPUT_VARIABLE includes)
    list(TRANSFORM ${group} REPLACE "(.*)=.*" "BERTH_COMPILE_FAMILY(\\1Kernels)\n" OUTPUT_VARIABLE families)
    string(JOIN "" text "#include \"${runner}\"\n" ${includes} ${families})
    set(source ${CMAKE_CURRENT_BINARY_DIR}/families/${group}.${extension})
    file(CONFIGURE OUTPUT ${source} CONTENT "${text}")
    list(APPEND generated ${source})
  endforeach()
  set(${variable} ${generated} PARENT_SCOPE)
endfunction()

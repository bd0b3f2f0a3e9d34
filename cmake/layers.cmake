# berth_layer(NAME [ABOVE layer] [FOLDERS ...] [LIBRARIES ...])
#
# Compiles the current folder and FOLDERS into libberth. The layer gets the include roots of the layers below it and no
# others, so including a header from a higher layer does not compile.
function(berth_layer name)
  cmake_parse_arguments(ARG "" "ABOVE" "FOLDERS;LIBRARIES" ${ARGN})
  list(TRANSFORM ARG_FOLDERS APPEND /*.cc)
  file(GLOB sources CONFIGURE_DEPENDS *.cc ${ARG_FOLDERS})

  add_library(berth_${name} OBJECT ${sources})
  target_include_directories(berth_${name} PUBLIC include PRIVATE .)
  target_link_libraries(berth_${name} PRIVATE fmt::fmt Threads::Threads ${ARG_LIBRARIES})
  if(ARG_ABOVE)
    target_link_libraries(berth_${name} PUBLIC berth_${ARG_ABOVE})
  endif()

  target_link_libraries(berth PRIVATE berth_${name})
  target_include_directories(berth INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
endfunction()

# berth_backend_module(NAME sources...)
#
# A back end that libberth opens at run time from its own folder. It exports its entry point alone, so code compiled
# for one instruction set is never shared with another.
function(berth_backend_module name)
  set(exports ${PROJECT_SOURCE_DIR}/cmake/backend_module.map)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE berth fmt::fmt)
  target_link_options(${name} PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
  set_target_properties(${name} PROPERTIES LINK_DEPENDS ${exports})
  add_dependencies(berth_backends ${name})
endfunction()

# Programs that run ops depend on this, since nothing links the modules.
add_custom_target(berth_backends)

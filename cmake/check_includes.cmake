# cmake -DROOT=CHECKOUT -DLAYER=NAME -P check_includes.cmake
#
# Fails if a file of the layer includes a header of a layer that is not below it, if a public header includes a private
# one, or if a layer above libberth includes a private header of another layer than its own and host/. The
# exception is python/, which runs the commands of cli/.
cmake_minimum_required(VERSION 3.22)

set(layers host allocator kernels placement runtime core train detect cli python)
set(above_libberth detect cli python)
list(FIND layers ${LAYER} own_rank)

file(GLOB_RECURSE files RELATIVE ${ROOT} ${ROOT}/${LAYER}/*.h ${ROOT}/${LAYER}/*.cc ${ROOT}/${LAYER}/*.cu ${ROOT}/${LAYER}/*.cuh)
foreach(file ${files})
  file(STRINGS ${ROOT}/${file} lines REGEX "^# *include")
  foreach(line ${lines})
    if(NOT line MATCHES "([\"<])((berth/)?([^/\">]+)[^\">]*)")
      continue()
    endif()
    set(bracket ${CMAKE_MATCH_1})
    set(header ${CMAKE_MATCH_2})
    set(is_public "${CMAKE_MATCH_3}")
    set(owner ${CMAKE_MATCH_4})
    if(header STREQUAL berth/berth.h)
      set(owner train)
    endif()
    list(FIND layers ${owner} rank)
    if(rank EQUAL -1 AND bracket STREQUAL "<")
      continue()
    elseif(rank EQUAL -1 OR header MATCHES "\\.\\./")
      message(SEND_ERROR "${file} includes ${header}. Write its path from the root of the checkout, or from berth/")
    elseif(rank GREATER own_rank)
      message(SEND_ERROR "${file} includes ${header}, but ${owner}/ is not below ${LAYER}/")
    elseif(NOT is_public AND file MATCHES "^${LAYER}/include/")
      message(SEND_ERROR "${file} is public, and includes the private header ${header}")
    elseif(NOT is_public AND LAYER IN_LIST above_libberth AND NOT owner MATCHES "^(host|cli|${LAYER})$")
      message(SEND_ERROR "${file} includes ${header}, which is private to ${owner}/")
    endif()
  endforeach()
endforeach()

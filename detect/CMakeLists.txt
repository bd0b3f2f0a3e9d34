find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(DETECT_LIBRARIES REQUIRED IMPORTED_TARGET libexif libwebp libwebpdemux stb)
find_file(BERTH_FONT DejaVuSans.ttf PATHS /usr/share/fonts PATH_SUFFIXES truetype/dejavu dejavu-sans-fonts TTF REQUIRED
  DOC "The TrueType font that is built in for drawing labels")

file(GLOB sources CONFIGURE_DEPENDS *.cc)

add_library(berth_detect SHARED ${sources})
add_library(berth::detect ALIAS berth_detect)
target_include_directories(berth_detect PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(berth_detect
  PUBLIC berth::berth
  PRIVATE fmt::fmt Threads::Threads JPEG::JPEG PNG::PNG yaml-cpp nlohmann_json::nlohmann_json PkgConfig::DETECT_LIBRARIES)

set_property(SOURCE draw.cc PROPERTY COMPILE_DEFINITIONS BERTH_FONT="${BERTH_FONT}")
# The pixel loops vectorise well only with these. Their values are always finite.
set_property(SOURCE compose.cc resize.cc PROPERTY COMPILE_OPTIONS
  -O3 -ffinite-math-only -fno-signed-zeros -fno-trapping-math -ffp-contract=off)

pkg_check_modules(BERTH_YAML REQUIRED IMPORTED_TARGET yaml-cpp)
find_package(nlohmann_json 3 REQUIRED)

# Everything but main(), since the Python package runs the same commands.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
list(REMOVE_ITEM sources main.cc)
add_library(berth_commands STATIC ${sources})
berth_check_includes(berth_commands)
target_link_libraries(berth_commands PUBLIC berth::detect fmt::fmt nlohmann_json::nlohmann_json PRIVATE PkgConfig::BERTH_YAML)
target_compile_definitions(berth_commands PUBLIC BERTH_VERSION="${PROJECT_VERSION}")
# Nothing here is on a hot path, and the JSON library is slow to optimise.
target_compile_options(berth_commands PRIVATE -O0)
berth_precompiled(berth_cli_headers OPTIONS -O0 HEADERS <nlohmann/json.hpp> LIBRARIES nlohmann_json::nlohmann_json)
target_precompile_headers(berth_commands REUSE_FROM berth_cli_headers)

add_executable(berth_cli main.cc)
set_target_properties(berth_cli PROPERTIES OUTPUT_NAME berth)
target_link_libraries(berth_cli PRIVATE berth_commands)
target_compile_options(berth_cli PRIVATE -O0 -fPIC)
target_precompile_headers(berth_cli REUSE_FROM berth_cli_headers)

find_package(nlohmann_json 3 REQUIRED)

berth_test(cli LIBRARIES nlohmann_json::nlohmann_json)
add_dependencies(cli_test berth_cli)

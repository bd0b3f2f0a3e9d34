find_package(nlohmann_json 3 REQUIRED)

berth_layer(train ABOVE core LIBRARIES nlohmann_json::nlohmann_json)

#pragma once

#include <filesystem>

#include "berth/placement/scope.h"

namespace berth::placement {

// Makes default_device()'s choice afresh, looking for cards under `root`.
DeviceChoice choose_default_device(const std::filesystem::path& root, bool announce = true);

// default_device(), without a lock or a copy once it has been chosen.
const DeviceChoice& default_choice(bool announce = true);

}  // namespace berth::placement

#pragma once

#include <filesystem>

namespace berth::detect {

// Makes PROJECT/NAME. If that exists and `exist_ok` is not set, makes NAME2, NAME3 or the first that does not, even
// among processes that start together. Throws FileError.
std::filesystem::path make_run_folder(const std::filesystem::path& project, const std::filesystem::path& name,
                                      bool exist_ok = false);

}  // namespace berth::detect

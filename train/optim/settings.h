// Checks of what a user gives an optimizer.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "berth/host/error.h"
#include "berth/train/module.h"

namespace berth::optim {

inline float checked(std::string_view name, double value, double below = INFINITY) {
  if (!(value >= 0 && value < below)) {
    throw InvalidArgument(fmt::format("optimizer: {} is {}, expected at least 0 and below {}", name, value, below));
  }
  return static_cast<float>(value);
}

// Every parameter is under the empty path.
inline bool is_under(const Parameter& parameter, const std::string& path) {
  return path.empty() || parameter.name == path || parameter.name.starts_with(path + ".");
}

inline void require_paths(std::string_view option, const std::vector<std::string>& paths,
                          const std::vector<Parameter>& parameters) {
  for (const std::string& path : paths) {
    if (std::ranges::any_of(parameters, [&](const Parameter& each) { return is_under(each, path); })) continue;
    throw InvalidArgument(fmt::format("optimizer: {} has the path {}, and no parameter is there", option, path));
  }
}

}  // namespace berth::optim

#include "kernels/cuda/switches.h"

#include <fmt/core.h>

#include "berth/host/error.h"
#include "host/environment.h"
#include "host/text.h"

namespace berth::kernels::cuda {

Switches read_switches() {
  Switches switches;
  const std::optional<Variable> disabled = first_variable({"BERTH_GPU_DISABLE"});
  if (!disabled) return switches;
  for (const std::string_view name : split_text(disabled->value, ", ")) {
    if (name == "fusion") {
      switches.fusion = false;
    } else if (name == "branches") {
      switches.branches = false;
    } else if (name == "dependent_launch") {
      switches.dependent_launch = false;
    } else if (name == "convolution_checks") {
      switches.convolution_checks = false;
    } else if (!name.empty()) {
      throw InvalidArgument(fmt::format(
          "{} names '{}', expected fusion, branches, dependent_launch or convolution_checks", disabled->name, name));
    }
  }
  return switches;
}

}  // namespace berth::kernels::cuda

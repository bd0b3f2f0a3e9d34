#pragma once

namespace berth::kernels::cuda {

// The optimisations that BERTH_GPU_DISABLE can turn off. It lists their names, separated by commas.
struct Switches {
  bool fusion = true;
  bool branches = true;
  bool dependent_launch = true;
};

// Throws InvalidArgument for a name that is not one of these.
Switches read_switches();

}  // namespace berth::kernels::cuda

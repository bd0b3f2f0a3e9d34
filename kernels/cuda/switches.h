#pragma once

namespace berth::kernels::cuda {

// What BERTH_GPU_DISABLE can turn off. It lists their names, separated by commas.
struct Switches {
  bool fusion = true;
  bool branches = true;
  bool dependent_launch = true;
  bool convolution_checks = true;  // Of Berth's kernels against the libraries', at their first use.
};

// Throws InvalidArgument for a name that is not one of these.
Switches read_switches();

}  // namespace berth::kernels::cuda

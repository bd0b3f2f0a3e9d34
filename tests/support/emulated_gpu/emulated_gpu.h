// A device that runs as much of the CUDA back end as a host can. The back end's own Launcher routes, checks and picks
// its kernels, and its own schedule orders its graphs. Berth's kernels run their threads' own code. cuDNN plans each
// convolution for an H100, and the CPU's kernels stand in for the libraries' calls.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/attention/selector.h"
#include "kernels/cuda/route.h"

namespace berth::kernels::cuda {

// A tuned kernel that goes to a library, and whose scratch need was asked for.
struct PlannedCall {
  Lowering steps;
  ScratchNeed need;
  bool tensor_cores = false;  // Known for cuDNN's calls only.
};

inline constexpr Card kH100Card{132, 232448, 233472};

// What the kernels whose scratch need was asked for would launch. So a dry run counts too, and a check does not.
struct LaunchCounts {
  int own = 0;     // Launches of Berth's kernels, the fused ones among them.
  int direct = 0;  // Calls of the direct kernels.
  int fused_forward = 0;
  int fused_backward = 0;
  int products = 0;           // Calls of cuBLASLt.
  int convolutions[3] = {};   // Calls of cuDNN, by Direction.
  int attention_forward = 0;  // Calls of cuDNN.
  int attention_backward = 0;
  int packed_slices = 0;              // Copies of images, to and from the packed memory that cuDNN needs.
  std::map<std::string, int> shared;  // By the name of the arguments' type, such as "NormApply".
};

struct EmulatedOptions {
  Card card = kH100Card;
  // Each of these is optional, and must outlive the device's use.
  std::vector<PlannedCall>* record = nullptr;
  LaunchCounts* counts = nullptr;
  // These are called after each such kernel, and can stand for a fault in it.
  std::function<void(const FusedCall&)> after_fused;
  std::function<void(const DirectConv&)> after_direct;
  // Gives the candidate that tuning finds fastest, of the choices with this name. Without it, nothing is tuned.
  std::function<size_t(const std::string&)> fastest;
  // This is called after each call of the fused attention, whose smallest problem can also be set.
  std::function<void(const AttentionCall&)> after_attention;
  int64_t fewest_attention_scores = AttentionSelector::kFewestScores;
};

// It has one device.
std::unique_ptr<Platform> emulated_platform(std::string type, EmulatedOptions options = {});

}  // namespace berth::kernels::cuda

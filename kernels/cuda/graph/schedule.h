// Spreads a graph's commands over streams, so that independent branches of a network run side by side. Nothing here
// needs CUDA.
//
// Two commands keep their order if one writes memory that the other touches. So every kernel sees the values that it
// would see on one stream, and the graph takes no more memory.
#pragma once

#include <span>
#include <vector>

#include "kernels/backend.h"

namespace berth::kernels::cuda {

inline constexpr int kGraphStreams = 4;

struct GraphNode {
  const Kernel* kernel = nullptr;
  std::span<std::byte> scratch;
  int stream = 0;
  // The nodes of other streams that must end before this one starts. Each comes earlier in the list.
  std::vector<size_t> waits;
  bool is_awaited = false;
};

// The commands' kernels, in their order. Without `branches`, only the commands that run aside leave stream 0.
std::vector<GraphNode> schedule(std::span<const Command> commands, bool branches);

}  // namespace berth::kernels::cuda

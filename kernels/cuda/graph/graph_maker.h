#pragma once

#include <optional>

#include "kernels/cuda/device/context.h"
#include "kernels/cuda/device/streams.h"
#include "kernels/cuda/gpu_runners.h"
#include "kernels/cuda/launcher.h"
#include "kernels/cuda/switches.h"

namespace berth::kernels::cuda {

// Makes CUDA graphs. It captures them on streams that are used for nothing else, so that other threads go on issuing
// work. The context is current for every call, destruction included, and outlives the graphs. Thread-safe.
class GraphMaker {
 public:
  GraphMaker(const Context& context, Launcher& launcher, GpuRunners& runners, const Switches& switches);

  // The graph is launched on `stream`.
  std::unique_ptr<Graph> make(std::span<const Command> commands, cudaStream_t stream);

 private:
  bool passes_launch_check();

  const Context& context_;
  Launcher& launcher_;
  GpuRunners& runners_;
  bool branches_;
  // capture_mutex() guards the rest.
  std::optional<bool> launches_dependently_;  // Empty until the first graph has had it checked.
  std::vector<StreamPointer> streams_;
};

}  // namespace berth::kernels::cuda

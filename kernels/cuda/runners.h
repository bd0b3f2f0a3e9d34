#pragma once

#include <functional>

#include "kernels/cuda/route.h"
#include "kernels/cuda/tuning/plan_choices.h"

namespace berth::kernels::cuda {

// What a Launcher asks of a card and its libraries, apart from running work, which an Executor does. The tests have
// an implementation that runs on the host. Thread-safe.
class Runners {
 public:
  virtual ~Runners() = default;

  virtual const Card& card() const = 0;
  // The workspace of the library's call among the steps, without their staging memory.
  virtual ScratchNeed workspace_need(const Lowering& steps) = 0;
  // Plans the call. Throws DeviceError if cuDNN cannot.
  virtual void build(const AttentionCall& call) = 0;

  // As Tuner's.
  virtual Standing standing(const PlanChoices& choices) = 0;
  // Fixes the order of the choices. If they have to be timed, and `can_time`, it calls run(candidate) several times.
  virtual void settle(PlanChoices& choices, bool can_time, const std::function<void(size_t)>& run) = 0;
};

}  // namespace berth::kernels::cuda

// Decides the order in which a call's candidates are preferred, and runs the call.
//
// So that a program gives the same bits whether or not it has run before, a shape's order is settled by its first
// launch in a training step, from the cache or by timing, and nothing else looks at the cache. Until then the library's
// ranking holds. A settled order changes only through restore().
//
// Nothing that is timed on a shared card goes into the cache, and it is timed only if the program demands tuning.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "berth/host/error.h"
#include "kernels/cuda/tuning/card_watch.h"
#include "kernels/cuda/tuning/choice_file.h"

namespace berth::kernels::cuda {

// A library does not support a plan that it offered, and has issued none of it.
class Unsupported : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

struct LibraryCall {
  PlanChoices& choices;
  PlanChoices::Build build;
  // Issues a built plan, which writes to `dummy_output` in place of the output unless that is null. Throws DeviceError.
  std::function<void(size_t candidate, std::byte* workspace, std::byte* dummy_output)> issue;
  size_t dummy_output_bytes = 0;
};

// Not thread-safe. Its device must be current for every call.
class Tuner {
 public:
  // Bounds the time that tuning takes, and the size of a checkpoint, in a program whose shapes never repeat.
  static constexpr size_t kMaxShapes = 1024;

  explicit Tuner(int ordinal);

  // Builds and runs nothing.
  ScratchNeed need(const PlanChoices& choices, size_t dummy_output_bytes);
  // Times nothing on a stream that is being captured.
  void run(const LibraryCall& call, std::span<std::byte> workspace, cudaStream_t stream);

  // These two are for choices that the caller runs itself, in memory of its own. settle() fixes their order. If that
  // takes timing, and `can_time`, it calls run(candidate), which issues work on `stream`.
  Standing standing(const PlanChoices& choices);
  void settle(PlanChoices& choices, bool can_time, const std::function<void(size_t)>& run, cudaStream_t stream);

  // The settled orders.
  std::string record() const { return format_orders(settled_, setting_); }
  void restore(std::string_view record);

 private:
  ScratchNeed need_to_settle(const PlanChoices& choices, size_t dummy_output_bytes);
  bool should_settle(const PlanChoices& choices) const;
  bool may_time();
  const PlanOrder& order_of(const PlanChoices& choices) const;
  PlanOrder choose(const LibraryCall& call, std::span<std::byte> workspace, cudaStream_t stream);

  std::string setting_;
  ChoiceFile cache_;
  CardWatch card_;
  PlanOrders settled_;
};

}  // namespace berth::kernels::cuda

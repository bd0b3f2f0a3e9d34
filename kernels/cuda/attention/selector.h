// Decides which attentions go to cuDNN. None does before its plan is built and its kind has passed a check on the card.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "kernels/backend.h"
#include "kernels/cuda/route.h"

namespace berth::kernels::cuda {

// Thread-safe.
class AttentionSelector {
 public:
  // Throws DeviceError if there is no plan.
  using Build = std::function<void(const AttentionCall&)>;

  // With fewer scores, blocks take too little time to repay the compiling.
  static constexpr int64_t kFewestScores = 1 << 23;

  // `generation` is the major number of the card's compute capability.
  explicit AttentionSelector(int generation, int64_t fewest_scores = kFewestScores)
      : generation_(generation), fewest_scores_(fewest_scores) {}

  // As Backend's, for an AttentionForward, or for an AttentionBackward together with its forward pass.
  Support support(const Kernel& kernel);
  void check(const Kernel& kernel, const Build& build, Executor& executor, Backend& backend,
             std::span<std::byte> memory);

 private:
  bool suits(const AttentionCall& call) const;

  int generation_;
  int64_t fewest_scores_;
  std::mutex mutex_;
  std::map<AttentionKind, bool> agreed_;
  std::map<PlanKey, bool> planned_;
};

}  // namespace berth::kernels::cuda

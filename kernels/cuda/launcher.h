#pragma once

#include "kernels/cuda/attention/selector.h"
#include "kernels/cuda/selector.h"

namespace berth::kernels::cuda {

// Decides how each kernel runs on one card, and gives the steps to an Executor. Nothing here needs CUDA, so the
// emulated GPU of the tests has one too. Its members are as Backend's. Thread-safe.
class Launcher {
 public:
  // `runners` outlives it. The rest is as for AttentionSelector.
  Launcher(Runners& runners, int generation, int64_t fewest_scores = AttentionSelector::kFewestScores)
      : runners_(runners), generation_(generation), selector_(runners), attention_(generation, fewest_scores) {}

  ScratchNeed scratch_need(const Kernel& kernel);
  void launch(const Kernel& kernel, std::span<std::byte> scratch, Executor& executor);
  std::string_view library(const Kernel& kernel);

  bool fuses(DType dtype) const { return runners_.card().fuses(dtype); }
  ConvFusion conv_fusion(const ConvShape& shape, DType dtype);
  Support support(const Kernel& kernel);

  void check_support(const Kernel& kernel, const TrialBench& bench);
  void check_kernel(const Kernel& kernel, const TrialBench& bench);
  void check_fusion(const ConvShape& shape, DType dtype, const TrialBench& bench);

 private:
  // For a kernel that no direct one can run, its `uses_own` is false.
  Verdict direct_verdict(const Kernel& kernel);
  // Calls visit(layer, grid, whether the rule picks it) for each pass that has a fused kernel.
  template <class Visit>
  void for_fused_passes(const ConvShape& shape, DType dtype, const Visit& visit) const;

  Runners& runners_;
  int generation_;
  Selector selector_;
  AttentionSelector attention_;
};

}  // namespace berth::kernels::cuda

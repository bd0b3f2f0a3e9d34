// Attention through cuDNN.
#pragma once

#include <span>

#include "kernels/cuda/attention/plan.h"

namespace berth::kernels::cuda {

// Not thread-safe. Its device must be current for every call, destruction included.
class AttentionRunner {
 public:
  // Throws DeviceError if cuDNN has no plan for the call.
  void build(const AttentionCall& call);
  ScratchNeed workspace_need(const AttentionCall& call);
  // As ConvRunner::run.
  std::shared_ptr<const void> run(const AttentionCall& call, std::span<std::byte> workspace, cudaStream_t stream);

 private:
  std::shared_ptr<AttentionPlan> plan(const AttentionCall& call);

  // Made on first use.
  std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)> handle_{nullptr, cudnnDestroy};
  std::map<AttentionKind, std::shared_ptr<KernelCache>> kernels_;
  PlanCache<AttentionPlan> plans_;
};

}  // namespace berth::kernels::cuda

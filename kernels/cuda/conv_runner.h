// Convolutions through cuDNN.
#pragma once

#include <memory>
#include <span>

#include "conv_plans.h"

namespace berth::kernels::cuda {

// Not thread-safe. Its device must be current for every call, construction and destruction included.
class ConvRunner {
 public:
  explicit ConvRunner(cudaStream_t stream);

  ScratchNeed workspace_need(const PackedConv& conv) { return plans(conv).choices.need(); }
  void run(const PackedConv& conv, std::span<std::byte> workspace);

 private:
  const ConvPlans& plans(const PackedConv& conv);

  std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)> handle_;
  PlanCache<ConvPlans> cache_;
};

}  // namespace berth::kernels::cuda

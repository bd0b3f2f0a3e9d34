// cuDNN's plan for one pass of an attention. Planning for a described card needs no GPU, but it needs a libcuda.so.1,
// since these engines compile their kernels at run time.
#pragma once

#include "kernels/cuda/attention/graph.h"

namespace berth::kernels::cuda {

// Compiled kernels that plans for other sizes can use again.
class KernelCache {
 public:
  const DnnDescriptor& get(const std::shared_ptr<const AttentionGraph>& graph);

 private:
  std::shared_ptr<const AttentionGraph> first_graph_;
  std::optional<DnnDescriptor> cache_;
};

class AttentionPlan {
 public:
  // Only ranks the engines. The optional `kernels` must serve one AttentionKind, and only forward passes can use it.
  AttentionPlan(const AttentionCall& call, NameCard name_card, std::shared_ptr<KernelCache> kernels = nullptr);

  // Of the engine that get() has built or would try first. Zero if there is none.
  size_t workspace() const;
  // Compiles the best engine on first use, in about 0.4 s. Throws DeviceError if there is none, or all fail.
  const DnnDescriptor& get();
  const AttentionGraph& graph() const { return *graph_; }

 private:
  NameCard name_card_;
  std::shared_ptr<KernelCache> kernels_;
  std::shared_ptr<const AttentionGraph> graph_;
  std::vector<DnnDescriptor> configurations_;
  std::optional<DnnDescriptor> plan_;
};

}  // namespace berth::kernels::cuda

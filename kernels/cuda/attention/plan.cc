#include "kernels/cuda/attention/plan.h"

#include "berth/host/error.h"

namespace berth::kernels::cuda {

const DnnDescriptor& KernelCache::get(const std::shared_ptr<const AttentionGraph>& graph) {
  if (cache_) return *cache_;
  DnnDescriptor made(CUDNN_BACKEND_KERNEL_CACHE_DESCRIPTOR);
  made.set(CUDNN_ATTR_KERNEL_CACHE_OPERATION_GRAPH, graph->get()).finalize();
  first_graph_ = graph;
  return cache_.emplace(std::move(made));
}

AttentionPlan::AttentionPlan(const AttentionCall& call, NameCard name_card, std::shared_ptr<KernelCache> kernels)
    : name_card_(std::move(name_card)),
      kernels_(std::move(kernels)),
      graph_(std::make_shared<const AttentionGraph>(call, name_card_, kernels_ != nullptr)),
      configurations_(ranked_engines(graph_->get(), CUDNN_HEUR_MODE_A, name_card_)) {}

size_t AttentionPlan::workspace() const {
  if (plan_) return workspace_of(*plan_);
  return configurations_.empty() ? 0 : expected_workspace(configurations_.front()).value_or(0);
}

const DnnDescriptor& AttentionPlan::get() {
  if (plan_) return *plan_;
  std::string refusal = "it ranks no engine";
  for (const DnnDescriptor& configuration : configurations_) {
    DnnDescriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    name_card_(plan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
    if (kernels_) plan.set(CUDNN_ATTR_EXECUTION_PLAN_KERNEL_CACHE, kernels_->get(graph_));
    const cudnnStatus_t status = plan.try_finalize();
    if (status == CUDNN_STATUS_SUCCESS) return plan_.emplace(std::move(plan));
    refusal = dnn_failure(status);
  }
  throw DeviceError("cuDNN has no plan for a fused attention on this GPU: " + refusal);
}

}  // namespace berth::kernels::cuda

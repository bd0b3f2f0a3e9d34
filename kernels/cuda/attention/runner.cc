#include "kernels/cuda/attention/runner.h"

#include "berth/host/error.h"
#include "kernels/cuda/route.h"

namespace berth::kernels::cuda {

std::shared_ptr<AttentionPlan> AttentionRunner::plan(const AttentionCall& call) {
  if (!handle_) {
    cudnnHandle_t made = nullptr;
    check(cudnnCreate(&made), "start");
    handle_.reset(made);
  }
  return plans_.find(plan_key(call), [&](bool /*deterministic*/) {
    // Inference meets a new length with every prompt. Training compiles for its own sizes, as the gradient must.
    std::shared_ptr<KernelCache> kernels;
    if (call.operands.forward.log_sums == nullptr) {
      kernels = kernels_.try_emplace(kind_of(call), std::make_shared<KernelCache>()).first->second;
    }
    return AttentionPlan(call, card_of(handle_.get()), kernels);
  });
}

void AttentionRunner::build(const AttentionCall& call) {
  // Earlier versions have faults that cudnn-frontend works around or refuses.
  constexpr size_t kOldestVersion = 91800;
  if (cudnnGetVersion() < kOldestVersion) throw DeviceError("fused attention needs cuDNN 9.18 or newer");
  plan(call)->get();
}

ScratchNeed AttentionRunner::workspace_need(const AttentionCall& call) {
  const size_t bytes = plan(call)->workspace();
  return {bytes, bytes};
}

std::shared_ptr<const void> AttentionRunner::run(const AttentionCall& call, std::span<std::byte> workspace,
                                                 cudaStream_t stream) {
  std::shared_ptr<AttentionPlan> found = plan(call);
  const DnnDescriptor& built = found->get();
  require_scratch(found->workspace(), workspace);
  check(cudnnSetStream(handle_.get(), stream), "use a stream");
  found->graph().bind(call, workspace.data(), [&](const DnnDescriptor& addresses) {
    check(cudnnBackendExecute(handle_.get(), built.get(), addresses.get()), "run a fused attention");
  });
  return found;
}

}  // namespace berth::kernels::cuda

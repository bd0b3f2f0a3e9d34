#include "kernels/cuda/cudnn/conv_runner.h"

#include "kernels/cuda/scratch.h"

namespace berth::kernels::cuda {
namespace {

void*& output_of(PackedConv& conv) {
  if (conv.direction == Direction::kForward) return conv.y;
  return conv.direction == Direction::kDataGradient ? conv.x : conv.w;
}

}  // namespace

ConvRunner::ConvRunner(Tuner& tuner) : tuner_(tuner), handle_(nullptr, cudnnDestroy) {
  cudnnHandle_t made = nullptr;
  check(cudnnCreate(&made), "start");
  handle_.reset(made);
}

std::shared_ptr<ConvPlans> ConvRunner::plans(const PackedConv& conv) {
  auto found = cache_.find(plan_key(conv),
                           [&](bool deterministic) { return ConvPlans(conv, deterministic, card_of(handle_.get())); });
  if (latest_ != nullptr && latest_ != found) latest_->forget_unbuilt();
  return latest_ = std::move(found);
}

ScratchNeed ConvRunner::workspace_need(const PackedConv& conv) {
  return tuner_.need(plans(conv)->choices(), dummy_output_bytes(conv));
}

std::shared_ptr<const void> ConvRunner::run(const PackedConv& conv, std::span<std::byte> workspace,
                                            cudaStream_t stream) {
  check(cudnnSetStream(handle_.get(), stream), "use a stream");
  std::shared_ptr<ConvPlans> found = plans(conv);
  const auto build = [&](size_t candidate) { found->plan(candidate); };
  const auto issue = [&](size_t candidate, std::byte* memory, std::byte* dummy_output) {
    PackedConv operands = conv;
    if (dummy_output != nullptr) output_of(operands) = dummy_output;
    const cudnnStatus_t status =
        cudnnBackendExecute(handle_.get(), found->plan(candidate).get(), bind_operands(operands, memory).get());
    if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) {
      throw Unsupported("cuDNN cannot run " + describe(conv) + ": " + dnn_failure(status));
    }
    if (status != CUDNN_STATUS_SUCCESS) check(status, "run " + describe(conv));
  };
  tuner_.run({found->choices(), build, issue, dummy_output_bytes(conv)}, workspace, stream);
  return found;
}

}  // namespace berth::kernels::cuda

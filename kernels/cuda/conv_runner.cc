#include "conv_runner.h"

namespace berth::kernels::cuda {

ConvRunner::ConvRunner(cudaStream_t stream) : handle_(nullptr, cudnnDestroy) {
  cudnnHandle_t made = nullptr;
  check(cudnnCreate(&made), "start");
  handle_.reset(made);
  check(cudnnSetStream(made, stream), "use a stream");
}

const ConvPlans& ConvRunner::plans(const PackedConv& conv) {
  const auto name_card = [&](DnnDescriptor& descriptor, cudnnBackendDescriptorType_t type) {
    if (type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
      descriptor.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle_.get());
    } else if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
      descriptor.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle_.get());
    }
  };
  return cache_.find(plan_key(conv), [&] { return plan_convolution(conv, name_card); });
}

void ConvRunner::run(const PackedConv& conv, std::span<std::byte> workspace) {
  const ConvPlan& chosen = plans(conv).choices.pick(workspace.size()).plan;
  const DnnDescriptor operands = bind_operands(conv, workspace.data());
  const cudnnStatus_t status = cudnnBackendExecute(handle_.get(), chosen.plan.get(), operands.get());
  if (status != CUDNN_STATUS_SUCCESS) check(status, "run " + describe(conv));
}

}  // namespace berth::kernels::cuda

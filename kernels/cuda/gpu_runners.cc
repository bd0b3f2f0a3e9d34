#include "kernels/cuda/gpu_runners.h"

#include "kernels/cuda/device/status.h"
#include "kernels/cuda/fused/entry_points.h"

namespace berth::kernels::cuda {
namespace {

// The code that was loaded decides, not the card: what was compiled for Turing has no fused kernels.
Card describe_card(int ordinal) {
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, empty_entry_point()), "describe a kernel");
  if (code.ptxVersion < 80) return {};
  const auto attribute = [ordinal](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, ordinal), "describe the GPU");
    return value;
  };
  return {attribute(cudaDevAttrMultiProcessorCount), attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
}

}  // namespace

void GpuRunners::OnStream::run_shared(const Kernel& kernel, std::span<std::byte> scratch) {
  runners_.own_.launch(entry_points(kernel), kernel.bytes().data(), scratch, stream_);
}

void GpuRunners::OnStream::run(const DirectConv& kernel, std::span<std::byte> scratch) {
  std::visit([&](const auto& own) { runners_.own_.launch(entry_points(kernel), &own, scratch, stream_); }, kernel);
}

void GpuRunners::OnStream::run(const FusedCall& call, std::span<std::byte> scratch) {
  FusedGrid grid = call.grid;
  const void* function = call.pass == FusedPass::kForward ? fused_forward_function(grid.variant, call.dtype)
                                                          : fused_backward_function(grid.variant, call.dtype);
  runners_.allow_shared_memory(function);
  FusedMemory memory{reinterpret_cast<float*>(scratch.data()), runners_.own_.tickets(stream_.handle)};
  void* arguments[] = {const_cast<void*>(call.arguments), &grid, &memory};
  start_kernel(function, dim3(grid.blocks, grid.channel_blocks), dim3(grid.threads), grid.shared_bytes, arguments,
               stream_);
}

GpuRunners::GpuRunners(int ordinal, bool has_bfloat16, bool may_fuse, cudaStream_t stream)
    : has_bfloat16_(has_bfloat16),
      stream_(stream),
      own_(stream),
      card_(may_fuse ? describe_card(ordinal) : Card()),
      tuner_(ordinal) {
  gemms_.emplace(tuner_);
  convolutions_.emplace(tuner_);
}

ScratchNeed GpuRunners::workspace_need(const Lowering& steps) {
  const std::lock_guard lock(libraries_);
  return std::visit([this](const auto& call) { return runner_for(call).workspace_need(call); }, steps.call);
}

void GpuRunners::build(const AttentionCall& call) {
  const std::lock_guard lock(libraries_);
  attentions_.build(call);
}

Standing GpuRunners::standing(const PlanChoices& choices) {
  const std::lock_guard lock(libraries_);
  return tuner_.standing(choices);
}

void GpuRunners::settle(PlanChoices& choices, bool can_time, const std::function<void(size_t)>& run) {
  const std::lock_guard lock(libraries_);
  tuner_.settle(choices, can_time, run, stream_);
}

std::string GpuRunners::kernel_choices() {
  const std::lock_guard lock(libraries_);
  return tuner_.record();
}

void GpuRunners::use_kernel_choices(std::string_view lines) {
  const std::lock_guard lock(libraries_);
  tuner_.restore(lines);
}

GemmRunner& GpuRunners::runner_for(const Gemm& /*call*/) { return *gemms_; }

ConvRunner& GpuRunners::runner_for(const PackedConv& call) {
  if (call.dtype == DType::kBFloat16 && !has_bfloat16_) {
    throw DeviceError("a bfloat16 convolution needs a GPU of compute capability 8.0 or more. Use float16 or float32");
  }
  return *convolutions_;
}

void GpuRunners::allow_shared_memory(const void* function) {
  const std::lock_guard lock(allowed_mutex_);
  if (allowed_.contains(function)) return;
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, card_.block_shared_bytes),
        "give a kernel shared memory");
  allowed_.insert(function);
}

}  // namespace berth::kernels::cuda

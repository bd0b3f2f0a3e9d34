#include "kernels/cuda/launcher.h"

#include "kernels/cuda/device/status.h"
#include "kernels/cuda/fused/entry_points.h"
#include "kernels/cuda/scratch.h"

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

int generation_of(int ordinal) {
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal), "describe the GPU");
  return major;
}

}  // namespace

class Launcher::OnStream final : public Executor {
 public:
  OnStream(Launcher& launcher, cudaStream_t stream) : launcher_(launcher), stream_(stream) {}

  // Keeps alive the library's plan that ran last.
  const std::shared_ptr<const void>& plan() const { return plan_; }

  void run_shared(const Kernel& kernel, std::span<std::byte> scratch) override {
    launcher_.own_.launch(kernel, scratch, stream_);
  }

  void run(const DirectConv& kernel, std::span<std::byte> scratch) override {
    std::visit([&](const auto& own) { launcher_.own_.launch(entry_points(kernel), &own, scratch, stream_); }, kernel);
  }

  void run(const FusedCall& call, std::span<std::byte> scratch) override {
    FusedGrid grid = call.grid;
    const void* function = call.pass == FusedPass::kForward ? fused_forward_function(grid.variant, call.dtype)
                                                            : fused_backward_function(grid.variant, call.dtype);
    launcher_.allow_shared_memory(function);
    FusedMemory memory{reinterpret_cast<float*>(scratch.data()), launcher_.own_.tickets(stream_)};
    void* arguments[] = {const_cast<void*>(call.arguments), &grid, &memory};
    launcher_.own_.start(function, dim3(grid.blocks, grid.channel_blocks), dim3(grid.threads), grid.shared_bytes,
                         arguments, stream_);
  }

  void run(const Gemm& call, std::span<std::byte> workspace) override { run_library(call, workspace); }
  void run(const PackedConv& call, std::span<std::byte> workspace) override { run_library(call, workspace); }
  void run(const AttentionCall& call, std::span<std::byte> workspace) override { run_library(call, workspace); }

 private:
  template <class Call>
  void run_library(const Call& call, std::span<std::byte> workspace) {
    const std::lock_guard lock(launcher_.libraries_);
    plan_ = launcher_.runner_for(call).run(call, workspace, stream_);
  }

  Launcher& launcher_;
  cudaStream_t stream_;
  std::shared_ptr<const void> plan_;
};

Launcher::Launcher(int ordinal, bool has_bfloat16, cudaStream_t stream)
    : has_bfloat16_(has_bfloat16),
      own_(stream),
      fusion_(describe_card(ordinal)),
      attention_(generation_of(ordinal)),
      tuner_(ordinal) {
  gemms_.emplace(tuner_);
  convolutions_.emplace(tuner_);
}

ScratchNeed Launcher::scratch_need(const Kernel& kernel) {
  return scratch_for(kernel, fusion_.card(), [this](const auto& call) {
    const std::lock_guard lock(libraries_);
    return runner_for(call).workspace_need(call);
  });
}

std::shared_ptr<const void> Launcher::launch(const Kernel& kernel, std::span<std::byte> scratch, cudaStream_t stream) {
  OnStream executor(*this, stream);
  executor.execute(kernel, fusion_.card(), scratch);
  return executor.plan();
}

void Launcher::check_fusion(const ConvShape& shape, DType dtype, std::span<std::byte> scratch, Backend& backend,
                            cudaStream_t stream) {
  OnStream executor(*this, stream);
  fusion_.check(shape, dtype, executor, backend, scratch);
}

Support Launcher::support(const Kernel& kernel) {
  // Only from Ampere on is a 16-bit product sure to have every epilogue.
  if (const auto* product = kernel.get_if<Matmul>()) return {has_bfloat16_ && takes_epilogue(*product)};
  return attention_.support(kernel);
}

void Launcher::check_support(const Kernel& kernel, std::span<std::byte> scratch, Backend& backend,
                             cudaStream_t stream) {
  OnStream executor(*this, stream);
  const auto build = [this](const AttentionCall& call) {
    const std::lock_guard lock(libraries_);
    attentions_.build(call);
  };
  attention_.check(kernel, build, executor, backend, scratch);
}

std::string Launcher::kernel_choices() {
  const std::lock_guard lock(libraries_);
  return tuner_.record();
}

void Launcher::use_kernel_choices(std::string_view lines) {
  const std::lock_guard lock(libraries_);
  tuner_.restore(lines);
}

GemmRunner& Launcher::runner_for(const Gemm& /*call*/) { return *gemms_; }

ConvRunner& Launcher::runner_for(const PackedConv& call) {
  if (call.dtype == DType::kBFloat16 && !has_bfloat16_) {
    throw DeviceError("a bfloat16 convolution needs a GPU of compute capability 8.0 or more. Use float16 or float32");
  }
  return *convolutions_;
}

AttentionRunner& Launcher::runner_for(const AttentionCall& /*call*/) { return attentions_; }

void Launcher::allow_shared_memory(const void* function) {
  const std::lock_guard lock(allowed_mutex_);
  if (allowed_.contains(function)) return;
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, fusion_.card().block_shared_bytes),
        "give a kernel shared memory");
  allowed_.insert(function);
}

}  // namespace berth::kernels::cuda

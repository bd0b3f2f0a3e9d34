#pragma once

#include <mutex>
#include <optional>
#include <set>

#include "kernels/cuda/attention/runner.h"
#include "kernels/cuda/attention/selector.h"
#include "kernels/cuda/cublas/gemm_runner.h"
#include "kernels/cuda/cudnn/conv_runner.h"
#include "kernels/cuda/fused/selector.h"
#include "kernels/cuda/kernels/launch.h"

namespace berth::kernels::cuda {

// Turns kernels into launches and library calls on a stream. Its device must be current for every call, construction
// and destruction included. Thread-safe.
class Launcher {
 public:
  // Proves on `stream` that a kernel runs.
  Launcher(int ordinal, bool has_bfloat16, cudaStream_t stream);

  ScratchNeed scratch_need(const Kernel& kernel);
  // Gives what keeps a library's plan alive, if it ran one. `stream` may be one that is being captured.
  std::shared_ptr<const void> launch(const Kernel& kernel, std::span<std::byte> scratch, cudaStream_t stream);

  FusionSelector& fusion() { return fusion_; }
  // As Backend's. `backend` copies on `stream`.
  void check_fusion(const ConvShape& shape, DType dtype, std::span<std::byte> scratch, Backend& backend,
                    cudaStream_t stream);

  Support support(const Kernel& kernel);
  void check_support(const Kernel& kernel, std::span<std::byte> scratch, Backend& backend, cudaStream_t stream);

  // As Backend's.
  std::string kernel_choices();
  void use_kernel_choices(std::string_view lines);

 private:
  class OnStream;

  GemmRunner& runner_for(const Gemm& call);
  ConvRunner& runner_for(const PackedConv& call);
  AttentionRunner& runner_for(const AttentionCall& call);
  // Lets the function ask for as much shared memory as the card has.
  void allow_shared_memory(const void* function);

  bool has_bfloat16_;
  OwnKernels own_;
  FusionSelector fusion_;
  AttentionSelector attention_;
  std::mutex allowed_mutex_;
  std::set<const void*> allowed_;
  std::mutex libraries_;
  Tuner tuner_;
  // Made after the first kernel, whose failure says more about an unusable card than theirs would.
  std::optional<GemmRunner> gemms_;
  std::optional<ConvRunner> convolutions_;
  AttentionRunner attentions_;
};

}  // namespace berth::kernels::cuda

#pragma once

#include <mutex>
#include <optional>
#include <set>

#include "kernels/cuda/attention/runner.h"
#include "kernels/cuda/cublas/gemm_runner.h"
#include "kernels/cuda/cudnn/conv_runner.h"
#include "kernels/cuda/kernels/launch.h"
#include "kernels/cuda/runners.h"

namespace berth::kernels::cuda {

// Berth's kernels, the libraries and their tuning, on a real card. Its device must be current for every call,
// construction and destruction included. Thread-safe.
class GpuRunners final : public Runners {
 public:
  class OnStream;

  // Proves on `stream` that a kernel runs. settle() times what is issued there.
  GpuRunners(int ordinal, bool has_bfloat16, bool may_fuse, cudaStream_t stream);

  const Card& card() const override { return card_; }
  ScratchNeed workspace_need(const Lowering& steps) override;
  void build(const AttentionCall& call) override;
  Standing standing(const PlanChoices& choices) override;
  void settle(PlanChoices& choices, bool can_time, const std::function<void(size_t)>& run) override;

  OwnKernels& own_kernels() { return own_; }

  // As Backend's.
  std::string kernel_choices();
  void use_kernel_choices(std::string_view lines);

 private:
  GemmRunner& runner_for(const Gemm& call);
  ConvRunner& runner_for(const PackedConv& call);
  AttentionRunner& runner_for(const AttentionCall& /*call*/) { return attentions_; }
  // Lets the function ask for as much shared memory as the card has.
  void allow_shared_memory(const void* function);

  bool has_bfloat16_;
  cudaStream_t stream_;
  OwnKernels own_;
  Card card_;
  std::mutex allowed_mutex_;
  std::set<const void*> allowed_;
  // Recursive, since what settle() times calls the libraries.
  std::recursive_mutex libraries_;
  Tuner tuner_;
  // Made after the first kernel, whose failure says more about an unusable card than theirs would.
  std::optional<GemmRunner> gemms_;
  std::optional<ConvRunner> convolutions_;
  AttentionRunner attentions_;
};

// Issues steps on a stream, which may be one that is being captured.
class GpuRunners::OnStream final : public Executor {
 public:
  OnStream(GpuRunners& runners, LaunchStream& stream) : runners_(runners), stream_(stream) {}

  // Keeps alive the library's plan that ran last.
  const std::shared_ptr<const void>& plan() const { return plan_; }

  void run_shared(const Kernel& kernel, std::span<std::byte> scratch) override;
  void run(const DirectConv& kernel, std::span<std::byte> scratch) override;
  void run(const FusedCall& call, std::span<std::byte> scratch) override;
  void run(const Gemm& call, std::span<std::byte> workspace) override { run_library(call, workspace); }
  void run(const PackedConv& call, std::span<std::byte> workspace) override { run_library(call, workspace); }
  void run(const AttentionCall& call, std::span<std::byte> workspace) override { run_library(call, workspace); }

 private:
  template <class Call>
  void run_library(const Call& call, std::span<std::byte> workspace) {
    const std::lock_guard lock(runners_.libraries_);
    stream_.ends_with_own_kernel = false;
    plan_ = runners_.runner_for(call).run(call, workspace, stream_.handle);
  }

  GpuRunners& runners_;
  LaunchStream& stream_;
  std::shared_ptr<const void> plan_;
};

}  // namespace berth::kernels::cuda

#include <fmt/core.h>

#include "berth/allocator/memory_source.h"
#include "berth/host/error.h"
#include "berth/placement/devices.h"
#include "kernels/gpu_needs.h"
#include "placement/registry.h"

namespace berth {
namespace {

class EmptyGraph final : public kernels::Graph {
 public:
  void launch() override {}
};

// Runs nothing. By itself, it has the needs of a GPU with bfloat16.
class DryRunBackend : public kernels::Backend {
 public:
  std::unique_ptr<MemorySource> create_memory_source() override {
    return simulated_memory_source(kSimulatedCapacity, kGpuPaging);
  }
  DType fast_dtype() const override { return DType::kBFloat16; }
  kernels::ScratchNeed scratch_need(const kernels::Kernel& kernel) override {
    return kernels::gpu_scratch_at_most(kernel);
  }
  void launch(const kernels::Kernel& /*kernel*/, std::span<std::byte> /*scratch*/) override {}
  void upload(void* /*device*/, const void* /*host*/, size_t /*bytes*/) override {}
  void download(void* /*host*/, const void* /*device*/, size_t bytes) override {
    throw DeviceError(fmt::format("cannot read {} bytes from a dry run, which computes nothing", bytes));
  }
  void synchronize() override {}
  bool has_side_stream() const override { return true; }
  int64_t block_elements() const override { return kGpuBlockElements; }
  std::unique_ptr<kernels::Graph> make_graph(std::span<const kernels::Command> /*commands*/) override {
    return std::make_unique<EmptyGraph>();
  }
};

class StandIn final : public DryRunBackend {
 public:
  explicit StandIn(kernels::Backend& like) : like_(like) {}

  std::unique_ptr<MemorySource> create_memory_source() override {
    // The same pages, so that the pool grows by the same steps.
    return simulated_memory_source(kSimulatedCapacity, like_.create_memory_source()->paging());
  }
  DType fast_dtype() const override { return like_.fast_dtype(); }
  bool has_side_stream() const override { return like_.has_side_stream(); }
  kernels::ScratchNeed scratch_need(const kernels::Kernel& kernel) override {
    return without_check(like_.scratch_need(kernel));
  }
  bool fuses(DType dtype) override { return like_.fuses(dtype); }
  // Kernels that have yet to be checked are expected to pass.
  kernels::ConvFusion conv_fusion(const kernels::ConvShape& shape, DType dtype) override {
    return without_check(like_.conv_fusion(shape, dtype));
  }
  kernels::Support support(const kernels::Kernel& kernel) override {
    const kernels::Support answer = like_.support(kernel);
    return {answer.takes, answer.is_too_large};
  }
  int64_t block_elements() const override { return like_.block_elements(); }
  std::string_view library(const kernels::Kernel& kernel) override { return like_.library(kernel); }

 private:
  // A check takes little memory, once. What tuning takes counts, as it does for the libraries.
  template <class Answer>
  static Answer without_check(Answer answer) {
    if (answer.check.for_tuning == 0) answer.check = {};
    return answer;
  }

  kernels::Backend& like_;
};

Device add_dry_run(const Device::State& like, std::unique_ptr<kernels::Backend> backend) {
  Device::State& state =
      placement::Registry::Locked()->add_unlisted(like, like.name + " (dry run)", std::move(backend));
  state.dry_run = true;
  return Device(state);
}

}  // namespace

Device dry_run_device(const Device& like) {
  return add_dry_run(like.state(), std::make_unique<StandIn>(like.backend()));
}

Device dry_run_gpu() {
  placement::Hardware any{.type = "GPU"};
  return add_dry_run({.name = "/device:GPU", .hardware = &any}, std::make_unique<DryRunBackend>());
}

}  // namespace berth

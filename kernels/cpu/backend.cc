#include "kernels/backend.h"

#include <fmt/core.h>

#include <cstring>
#include <fstream>

#include "berth/allocator/labels.h"
#include "berth/allocator/memory_source.h"
#include "berth/host/error.h"
#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/conv/fused.h"
#include "kernels/cpu/gemm/batch.h"
#include "kernels/cpu/gemm/gemm.h"
#include "kernels/cpu/library_kernels.h"
#include "kernels/cpu/run_family.h"
#include "kernels/cpu/simd/transposition.h"
#include "kernels/shared/indexing/indexing.h"
#include "kernels/shared/reduction/reductions.h"

namespace berth::kernels::cpu {
namespace {

// A run of fixed length, with no early exit, is checked in SIMD lanes.
constexpr int kIndexRun = 128;

bool any_outside(const int32_t* indices, int64_t size) {
  const auto bound = static_cast<uint32_t>(std::min<int64_t>(size, int64_t{1} << 31));
  int outside = 0;
  for (int i = 0; i < kIndexRun; ++i) outside |= static_cast<uint32_t>(indices[i]) >= bound ? 1 : 0;
  return outside != 0;
}

void check_indices(const CheckIndices& check) {
  for (int64_t i = 0; i < check.count; ++i) {
    while (i % kIndexRun == 0 && i + kIndexRun < check.count && !any_outside(check.indices + i, check.size))
      i += kIndexRun;
    const int32_t index = check.indices[i];
    if (is_below(index, check.size) || index == check.ignored) continue;
    const std::string_view layer = LayerLabel::current();
    throw InvalidArgument(fmt::format("{}: got index {} at position {}, expected at least 0 and below {}{}",
                                      OpLabel::current(), index, i, check.size,
                                      layer.empty() ? "" : fmt::format(" (in {})", layer)));
  }
}

template <class K>
void start(const K& kernel, Scratch& scratch) {
  run(kernel, scratch);
}

void start(const Matmul& kernel, Scratch& scratch) { run_batch(kernel, scratch); }

// The shared kernel takes one value at a time, and the CPU's convolutions leave only one part to add.
void add_parts(const AddParts& kernel, Scratch& scratch) {
  for (const AddParts::Sum& sum : kernel.sums) {
    for (int part = 0; part < sum.count; ++part) {
      Elementwise<Copy> copy{{1, sum.size}};
      copy.inputs[0].buffer = {const_cast<float*>(sum.parts) + part * sum.size};
      copy.out.buffer = {sum.out};
      copy.accumulate = sum.accumulate || part > 0;
      run_family<ElementwiseKernels>(copy, scratch);
    }
  }
}

void run_any(const Kernel& kernel, Scratch& scratch) {
  if (run_if_fused(kernel, scratch)) return;
  if (!kernel.is_shared())
    return kernel.visit<LibraryKernels>([&](const auto& arguments) { start(arguments, scratch); });
  if (!scratch.measuring()) {
    if (const auto* check = kernel.get_if<CheckIndices>()) return check_indices(*check);
    if (const auto* sums = kernel.get_if<AddParts>()) return add_parts(*sums, scratch);
    if (const auto* copy = kernel.get_if<Elementwise<Copy>>(); copy != nullptr && copy_in_tiles(*copy)) return;
  }
  kernel.visit_family(
      [&]<class Family>(std::type_identity<Family> /*family*/) { run_family<Family>(kernel, scratch); });
}

class CpuBackend final : public Backend {
 public:
  std::unique_ptr<MemorySource> create_memory_source() override { return host_memory_source(); }
  DType fast_dtype() const override { return has_fast_pairs() ? DType::kBFloat16 : DType::kFloat32; }

  ScratchNeed scratch_need(const Kernel& kernel) override {
    Scratch measure;
    run_any(kernel, measure);
    return {.least = measure.taken(), .wanted = measure.taken()};
  }

  void launch(const Kernel& kernel, std::span<std::byte> memory) override {
    Scratch scratch(memory.data());
    run_any(kernel, scratch);
  }

  bool fuses(DType dtype) override { return can_fuse(dtype); }
  ConvFusion conv_fusion(const ConvShape& shape, DType dtype) override {
    return fusion_pays(shape, dtype) ? ConvFusion{.forward = true, .weight_parts = 1} : ConvFusion();
  }
  int64_t packed_weight_floats(const InferenceConv& kernel) override { return cpu::packed_weight_floats(kernel); }

  Support support(const Kernel& kernel) override {
    if (const auto* backward = kernel.get_if<AttentionBackward>()) {
      return {fused_attention_pays(backward->forward.shape, true)};
    }
    const auto* forward = kernel.get_if<AttentionForward>();
    return {forward != nullptr && fused_attention_pays(forward->shape, false)};
  }

  void upload(void* device, const void* host, size_t bytes) override { std::memcpy(device, host, bytes); }
  void download(void* host, const void* device, size_t bytes) override { std::memcpy(host, device, bytes); }
  void synchronize() override {}
  std::string_view library(const Kernel& /*kernel*/) override { return "Eigen"; }
};

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

class CpuPlatform final : public Platform {
 public:
  std::string type() const override { return "CPU"; }

  std::vector<PhysicalDevice> discover() override {
    const std::string name = processor_name();
    return {
        {.description = fmt::format("name: {}, cores: {}, kernels: {}", name, available_cores(), BERTH_INSTRUCTION_SET),
         .model = name,
         .total_memory = host_memory_source()->capacity()}};
  }

  std::unique_ptr<Backend> open(int /*index*/) override { return std::make_unique<CpuBackend>(); }
};

}  // namespace
}  // namespace berth::kernels::cpu

berth::kernels::Platform* berth_platform() { return new berth::kernels::cpu::CpuPlatform; }

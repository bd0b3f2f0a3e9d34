#include "tests/support/emulated_gpu/emulated_gpu.h"

#include <cxxabi.h>
#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <mutex>

#include "berth/allocator/memory_source.h"
#include "berth/placement/device.h"
#include "kernels/cuda/fused/selector.h"
#include "kernels/cuda/kernels/entry_points.h"
#include "kernels/cuda/scratch.h"
#include "kernels/shared/elementwise/activations.h"
#include "kernels/shared/kernel.h"
#include "runtime/launch.h"
#include "tests/support/emulated_gpu/h100.h"
#include "tests/support/emulated_gpu/host_grid.h"

namespace berth::kernels::cuda {
namespace {

void stand_in(const Gemm& gemm);

// As in cuBLASLt, the epilogue takes the sums before they are rounded.
void stand_in_with_epilogue(const Gemm& gemm) {
  const GemmOperand& c = gemm.c;
  std::vector<float> sums(c.rows * c.cols);
  stand_in(Gemm{gemm.a, gemm.b, {{sums.data()}, c.rows, c.cols, c.rows}});
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    const int64_t at = i / c.rows * c.leading + i % c.rows;
    float value = sums[i];
    if (gemm.has_bias) value += load<float>(Buffer{const_cast<void*>(gemm.bias), c.buffer.dtype}, i % c.rows);
    if (gemm.keeps_input) kernels::store(Buffer{gemm.before_epilogue, c.buffer.dtype}, at, value);
    if (gemm.epilogue != Epilogue::kNone)
      value = gemm.epilogue == Epilogue::kRelu ? Relu::value(value) : TanhGelu::value(value);
    kernels::store(c.buffer, at, value);
  }
}

// It drops other weights than the CPU does, as cuDNN would, and knows the stream only by the offset in memory.
void stand_in(const AttentionCall& call) {
  AttentionBackward operands = call.operands;
  if (operands.forward.dropout > 0) operands.forward.stream = ~*static_cast<const uint32_t*>(call.random_offset);
  call.is_backward ? runtime::launch(Device("cpu"), operands) : runtime::launch(Device("cpu"), operands.forward);
}

void stand_in(const Gemm& gemm) {
  if (gemm.has_bias || gemm.epilogue != Epilogue::kNone) return stand_in_with_epilogue(gemm);
  for (const GemmOperand& operand : {gemm.a, gemm.b, gemm.c}) ASSERT_GE(operand.leading, operand.rows);
  for (int64_t i = 0; i < gemm.calls * gemm.batch; ++i) {
    const auto transpose = [&](const GemmOperand& operand) {
      return Matrix{{operand.data(i / gemm.batch, i % gemm.batch), operand.buffer.dtype}, operand.leading};
    };
    runtime::launch(Device("cpu"), Matmul{gemm.c.cols, gemm.c.rows, gemm.a.transposed ? gemm.a.rows : gemm.a.cols,
                                          transpose(gemm.b), transpose(gemm.a), transpose(gemm.c), gemm.b.transposed,
                                          gemm.a.transposed, gemm.accumulate});
  }
}

void stand_in(const PackedConv& conv) {
  const Device cpu("cpu");
  const ConvShape& shape = conv.shape;
  const Matrix x{{conv.x, conv.dtype}, shape.in_channels};
  const Matrix y{{conv.y, conv.dtype}, shape.out_channels};
  const Buffer w{conv.w, conv.dtype};
  if (conv.direction == Direction::kForward) return runtime::launch(cpu, ConvForward{shape, x, w, nullptr, y});
  if (conv.direction == Direction::kDataGradient)
    return runtime::launch(cpu, ConvDataGradient{shape, y, w, x, conv.accumulate});
  std::vector<float> exact(shape.out_channels * shape.y.kernel * shape.x.kernel * shape.in_channels / shape.groups);
  runtime::launch(cpu, ConvWeightGradient{shape, x, y, exact.data()});
  for (int64_t i = 0; i < std::ssize(exact); ++i) kernels::store(Matrix{w}, 0, i, exact[i], conv.accumulate);
}

class StandInLibraries final : public HostExecutor {
 public:
  explicit StandInLibraries(const EmulatedOptions& options) : options_(options) {}

  using HostExecutor::run;
  void run(const Gemm& call, std::span<std::byte> /*workspace*/) override { stand_in(call); }
  void run(const PackedConv& call, std::span<std::byte> /*workspace*/) override { stand_in(call); }
  void run(const AttentionCall& call, std::span<std::byte> /*workspace*/) override {
    stand_in(call);
    if (options_.after_attention) options_.after_attention(call);
  }
  void run(const FusedCall& call, std::span<std::byte> scratch) override {
    HostExecutor::run(call, scratch);
    if (options_.after_fused) options_.after_fused(call);
  }

 private:
  const EmulatedOptions& options_;
};

class Counter final : public Executor {
 public:
  explicit Counter(LaunchCounts& counts) : counts_(counts) {}

  void run_shared(const Kernel& kernel, std::span<std::byte> /*scratch*/) override {
    count(entry_points(kernel));
    const std::unique_ptr<char, void (*)(void*)> spelled(
        abi::__cxa_demangle(kernel.type().name(), nullptr, nullptr, nullptr), std::free);
    std::string name = spelled.get();
    constexpr std::string_view kNamespace = "berth::kernels::";
    for (size_t at = 0; (at = name.find(kNamespace)) != std::string::npos;) name.erase(at, kNamespace.size());
    ++counts_.shared[name];
  }
  void run(const DirectConv& kernel, std::span<std::byte> /*scratch*/) override { count(entry_points(kernel)); }
  void run(const FusedCall& call, std::span<std::byte> /*scratch*/) override {
    ++counts_.own;
    ++(call.pass == FusedPass::kForward ? counts_.fused_forward : counts_.fused_backward);
  }
  void run(const Gemm& /*call*/, std::span<std::byte> /*workspace*/) override { ++counts_.products; }
  void run(const PackedConv& call, std::span<std::byte> /*workspace*/) override {
    ++counts_.convolutions[static_cast<int>(call.direction)];
  }
  void run(const AttentionCall& call, std::span<std::byte> /*workspace*/) override {
    ++(call.is_backward ? counts_.attention_backward : counts_.attention_forward);
  }

 private:
  void count(const EntryPoints& functions) {
    for (const EntryPoint& each : {functions.first, functions.second}) counts_.own += each.grid.empty() ? 0 : 1;
  }

  LaunchCounts& counts_;
};

// Like a CUDA graph, it has the arguments of its making.
class EmulatedGraph final : public Graph {
 public:
  EmulatedGraph(Backend& backend, std::span<const Command> commands) : backend_(backend) {
    for (const Command& command : commands) {
      if (command.kernel == nullptr) continue;
      std::vector<std::byte>& arguments = arguments_.emplace_back(command.kernel->bytes().size());
      command.kernel->copy_arguments(arguments.data());
      launches_.emplace_back(command.kernel->with_arguments(arguments.data()), command.scratch);
    }
  }

  void launch() override {
    for (const auto& [kernel, scratch] : launches_) backend_.launch(kernel, scratch);
  }

 private:
  Backend& backend_;
  std::deque<std::vector<std::byte>> arguments_;
  std::vector<std::pair<Kernel, std::span<std::byte>>> launches_;
};

class EmulatedBackend final : public Backend {
 public:
  explicit EmulatedBackend(EmulatedOptions options)
      : options_(std::move(options)), fusion_(options_.card), attention_(9, options_.fewest_attention_scores) {}

  std::unique_ptr<MemorySource> create_memory_source() override { return host_memory_source(); }
  DType fast_dtype() const override { return DType::kBFloat16; }
  // Its work runs at once, in order. This makes ops hold memory as they do on a GPU.
  bool has_side_stream() const override { return true; }

  ScratchNeed scratch_need(const Kernel& kernel) override {
    const std::lock_guard lock(mutex_);
    const ScratchNeed need = need_of(kernel);
    // Counting touches no memory.
    if (options_.counts != nullptr) Counter(*options_.counts).execute(kernel, options_.card, {&unused_, need.least});
    return need;
  }

  void launch(const Kernel& kernel, std::span<std::byte> scratch) override {
    const std::lock_guard lock(mutex_);
    StandInLibraries(options_).execute(kernel, options_.card, scratch);
  }

  bool fuses(DType dtype) override { return options_.card.fuses(dtype); }
  ConvFusion conv_fusion(const ConvShape& shape, DType dtype) override { return fusion_.fusion(shape, dtype); }
  void check_fusion(const ConvShape& shape, DType dtype, std::span<std::byte> scratch) override {
    const std::lock_guard lock(mutex_);
    StandInLibraries executor(options_);
    fusion_.check(shape, dtype, executor, *this, scratch);
  }

  Support support(const Kernel& kernel) override {
    const auto* product = kernel.get_if<Matmul>();
    return product != nullptr ? Support{takes_epilogue(*product)} : attention_.support(kernel);
  }
  // cuDNN plans attention only beside a driver, so that has a test program of its own.
  void check_support(const Kernel& kernel, std::span<std::byte> scratch) override {
    const std::lock_guard lock(mutex_);
    StandInLibraries executor(options_);
    attention_.check(
        kernel, [](const AttentionCall& /*call*/) {}, executor, *this, scratch);
  }
  int64_t block_elements() const override { return kGpuBlockElements; }

  std::unique_ptr<Graph> make_graph(std::span<const Command> commands) override {
    return std::make_unique<EmulatedGraph>(*this, commands);
  }

  void upload(void* device, const void* host, size_t bytes) override { std::memcpy(device, host, bytes); }
  void download(void* host, const void* device, size_t bytes) override { std::memcpy(host, device, bytes); }
  void synchronize() override {}

 private:
  ScratchNeed need_of(const Kernel& kernel) {
    if (!kernel.is_shared()) {
      const Route route = choose_route(kernel, options_.card, nullptr);
      if (const auto* steps = std::get_if<Lowering>(&route)) return plan(*steps);
    }
    return scratch_for(kernel, options_.card, [](const auto& /*call*/) { return ScratchNeed(); });
  }

  ScratchNeed plan(const Lowering& steps) {
    PlannedCall call{steps};
    if (const auto* conv = std::get_if<PackedConv>(&steps.call)) {
      ConvPlans& plans = *plans_.find(plan_key(*conv), [&](bool repeats) { return plan_for_h100(*conv, repeats); });
      call.need = plans.choices().need(plans.choices().ranking());
      call.tensor_cores = plans.uses_tensor_cores(untuned_pick(plans, call.need.wanted));
    }
    call.need = {steps.staging_bytes + call.need.least, steps.staging_bytes + call.need.wanted};
    if (options_.record != nullptr) options_.record->push_back(call);
    return call.need;
  }

  std::mutex mutex_;
  EmulatedOptions options_;
  FusionSelector fusion_;
  AttentionSelector attention_;
  PlanCache<ConvPlans> plans_;
  alignas(256) std::byte unused_{};
};

class EmulatedPlatform final : public Platform {
 public:
  EmulatedPlatform(std::string type, EmulatedOptions options) : type_(std::move(type)), options_(std::move(options)) {}

  std::string type() const override { return type_; }
  std::vector<PhysicalDevice> discover() override {
    return {{.description = "an emulated GPU", .model = "Emulated GPU", .total_memory = size_t{4} << 30}};
  }
  std::unique_ptr<Backend> open(int /*index*/) override {
    if (!cudnn_plans()) throw DeviceError(kCudnnNeedsDriver);
    return std::make_unique<EmulatedBackend>(options_);
  }

 private:
  std::string type_;
  EmulatedOptions options_;
};

}  // namespace

std::unique_ptr<Platform> emulated_platform(std::string type, EmulatedOptions options) {
  return std::make_unique<EmulatedPlatform>(std::move(type), std::move(options));
}

}  // namespace berth::kernels::cuda

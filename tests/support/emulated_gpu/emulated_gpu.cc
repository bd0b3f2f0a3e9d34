#include "tests/support/emulated_gpu/emulated_gpu.h"

#include <cxxabi.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <mutex>

#include "berth/allocator/memory_source.h"
#include "berth/placement/device.h"
#include "kernels/cuda/graph/accesses.h"
#include "kernels/cuda/graph/schedule.h"
#include "kernels/cuda/kernels/entry_points.h"
#include "kernels/cuda/launcher.h"
#include "kernels/cuda/scratch.h"
#include "kernels/shared/elementwise/activations.h"
#include "kernels/shared/kernel.h"
#include "kernels/tuning.h"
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

// cuDNN's plans for an H100, and tuning by the times that the options give. The back end's lock guards it.
class EmulatedRunners final : public Runners {
 public:
  explicit EmulatedRunners(const EmulatedOptions& options) : options_(options) {}

  const Card& card() const override { return options_.card; }

  ScratchNeed workspace_need(const Lowering& steps) override {
    PlannedCall call{steps};
    if (const auto* conv = std::get_if<PackedConv>(&steps.call)) {
      call.need = need_of(*conv);
      call.tensor_cores = plans(*conv).uses_tensor_cores(untuned_pick(plans(*conv), call.need.wanted));
    }
    if (options_.counts != nullptr) {
      options_.counts->packed_slices += static_cast<int>(steps.copy_in.size());
      if (steps.copy_out && steps.copy_out->out.buffer.dtype != DType::kFloat32) ++options_.counts->packed_slices;
    }
    const ScratchNeed workspace = call.need;
    call.need = {steps.staging_bytes + workspace.least, steps.staging_bytes + workspace.wanted};
    if (options_.record != nullptr) options_.record->push_back(call);
    return workspace;
  }

  ScratchNeed need_of(const PackedConv& conv) {
    const PlanChoices& choices = plans(conv).choices();
    return choices.need(choices.ranking());
  }

  // cuDNN plans attention only beside a driver, so that has a test program of its own.
  void build(const AttentionCall& /*call*/) override {}

  Standing standing(const PlanChoices& choices) override {
    if (const auto found = settled_.find(choices.name()); found != settled_.end()) return {found->second};
    const bool is_due = options_.fastest && may_tune() && choices.contenders().size() > 1;
    return {0, is_due, is_due};
  }

  void settle(PlanChoices& choices, bool can_time, const std::function<void(size_t)>& run) override {
    for (const size_t candidate : can_time ? choices.contenders() : PlanOrder()) run(candidate);
    settled_[choices.name()] = can_time ? options_.fastest(choices.name()) : 0;
  }

 private:
  ConvPlans& plans(const PackedConv& conv) {
    return *plans_.find(plan_key(conv), [&](bool repeats) { return plan_for_h100(conv, repeats); });
  }

  const EmulatedOptions& options_;
  PlanCache<ConvPlans> plans_;
  std::map<std::string, size_t> settled_;
};

class StandInLibraries final : public HostExecutor {
 public:
  StandInLibraries(const EmulatedOptions& options, EmulatedRunners& runners) : options_(options), runners_(runners) {}

  using HostExecutor::run;
  void run(const Gemm& call, std::span<std::byte> /*workspace*/) override { stand_in(call); }
  void run(const PackedConv& call, std::span<std::byte> workspace) override {
    require_scratch(runners_.need_of(call).least, workspace);
    stand_in(call);
  }
  void run(const DirectConv& kernel, std::span<std::byte> scratch) override {
    HostExecutor::run(kernel, scratch);
    if (options_.after_direct) options_.after_direct(kernel);
  }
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
  EmulatedRunners& runners_;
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
  void run(const DirectConv& kernel, std::span<std::byte> /*scratch*/) override {
    count(entry_points(kernel));
    ++counts_.direct;
  }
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

// Fails the test if the arguments hold an address that their accesses leave out.
void expect_accesses_cover_addresses(const Kernel& kernel) {
  const std::optional<std::vector<Access>> accesses = accesses_of(kernel);
  for (size_t at = 0; accesses && at + sizeof(void*) <= kernel.bytes().size(); at += sizeof(void*)) {
    Access word{.bytes = 1};
    std::memcpy(&word.data, &kernel.bytes()[at], sizeof word.data);
    // Linux maps memory there, and no pair of a kernel's 32-bit numbers looks like that.
    if (reinterpret_cast<uintptr_t>(word.data) >> 45 != 3) continue;
    EXPECT_TRUE(std::ranges::any_of(*accesses, [&](const Access& access) { return access.overlaps(word); }))
        << kernel.type().name() << " at byte " << at;
  }
}

// Like a CUDA graph, it has the arguments of its making. Of the nodes that may run, it always takes the one that was
// issued last, so that a missing edge changes the results.
class EmulatedGraph final : public Graph {
 public:
  EmulatedGraph(Backend& backend, std::span<const Command> commands) : backend_(backend) {
    const std::vector<GraphNode> nodes = schedule(commands, true);
    std::array<std::deque<size_t>, kGraphStreams> streams;
    for (size_t i = 0; i < nodes.size(); ++i) streams[nodes[i].stream].push_back(i);
    std::vector<bool> has_run(nodes.size());
    const auto rank = [&](const std::deque<size_t>& stream) {
      const auto is_done = [&](size_t node) -> bool { return has_run[node]; };
      return !stream.empty() && std::ranges::all_of(nodes[stream.front()].waits, is_done) ? stream.front() + 1 : 0;
    };
    while (launches_.size() < nodes.size()) {
      std::deque<size_t>& stream = *std::ranges::max_element(streams, {}, rank);
      const GraphNode& node = nodes[stream.front()];
      has_run[stream.front()] = true;
      stream.pop_front();
      std::vector<std::byte>& arguments = arguments_.emplace_back(node.kernel->bytes().size());
      node.kernel->copy_arguments(arguments.data());
      expect_accesses_cover_addresses(
          launches_.emplace_back(node.kernel->with_arguments(arguments.data()), node.scratch).first);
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
  explicit EmulatedBackend(EmulatedOptions options) : options_(std::move(options)) {}

  std::unique_ptr<MemorySource> create_memory_source() override { return host_memory_source(); }
  DType fast_dtype() const override { return DType::kBFloat16; }
  // Its work runs at once, in order. This makes ops hold memory as they do on a GPU.
  bool has_side_stream() const override { return true; }

  ScratchNeed scratch_need(const Kernel& kernel) override {
    const std::lock_guard lock(mutex_);
    const ScratchNeed need = launcher_.scratch_need(kernel);
    // After a check the kernel is asked about again, and has been counted.
    if (options_.counts != nullptr && !std::exchange(has_checked_, false)) {
      Counter counter(*options_.counts);
      // Counting touches no memory.
      launcher_.launch(kernel, {&unused_, need.least}, counter);
    }
    return need;
  }

  void launch(const Kernel& kernel, std::span<std::byte> scratch) override {
    const std::lock_guard lock(mutex_);
    launcher_.launch(kernel, scratch, executor_);
  }

  void check_kernel(const Kernel& kernel, std::span<std::byte> scratch) override {
    const std::lock_guard lock(mutex_);
    launcher_.check_kernel(kernel, {executor_, *this, scratch});
    has_checked_ = true;
  }

  bool fuses(DType dtype) override { return launcher_.fuses(dtype); }
  ConvFusion conv_fusion(const ConvShape& shape, DType dtype) override {
    const std::lock_guard lock(mutex_);
    return launcher_.conv_fusion(shape, dtype);
  }
  void check_fusion(const ConvShape& shape, DType dtype, std::span<std::byte> scratch) override {
    const std::lock_guard lock(mutex_);
    launcher_.check_fusion(shape, dtype, {executor_, *this, scratch});
  }

  Support support(const Kernel& kernel) override { return launcher_.support(kernel); }
  void check_support(const Kernel& kernel, std::span<std::byte> scratch) override {
    const std::lock_guard lock(mutex_);
    launcher_.check_support(kernel, {executor_, *this, scratch});
  }
  int64_t block_elements() const override { return kGpuBlockElements; }

  std::unique_ptr<Graph> make_graph(std::span<const Command> commands) override {
    return std::make_unique<EmulatedGraph>(*this, commands);
  }

  void upload(void* device, const void* host, size_t bytes) override { std::memcpy(device, host, bytes); }
  void download(void* host, const void* device, size_t bytes) override { std::memcpy(host, device, bytes); }
  void synchronize() override {}

 private:
  std::mutex mutex_;
  EmulatedOptions options_;
  EmulatedRunners runners_{options_};
  Launcher launcher_{runners_, 9, options_.fewest_attention_scores};
  StandInLibraries executor_{options_, runners_};
  bool has_checked_ = false;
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

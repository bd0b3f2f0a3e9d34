// Fused layers under memory limits, capture, tuning and the first-use check.
#include <gmock/gmock.h>

#include <algorithm>

#include "berth/berth.h"
#include "berth/core/gradient_watch.h"
#include "berth/host/log.h"
#include "kernels/shared/fused_conv.h"
#include "kernels/tuning.h"
#include "runtime/launch.h"
#include "tests/kernels/cuda/fused/layers.h"
#include "tests/kernels/cuda/fused/net.h"
#include "tests/kernels/cuda/steps.h"
#include "tests/support/scratch_folder.h"

namespace berth::kernels::cuda {
namespace {

using Fusion = EmulatedTest;

TEST_F(Fusion, GivesTheSameBitsUnderAMemoryLimit) {
  const Device device = find_device("fused:0");
  const DeviceScope on(device);
  const auto run = [&](std::optional<size_t> room) {
    Net net;
    Tensor x = cast(net.leaf({2, 8, 40, 16}, -1, 1), DType::kBFloat16);
    Allocator& allocator = device.allocator();
    const AllocatorStats stats = allocator.stats();
    const Block taken = allocator.allocate(room ? stats.limit - stats.in_use - *room : 1);
    reset_memory_stats(device);
    const size_t before = get_memory_info(device).current;
    for (int i = 0; i < 16; ++i) {
      x = net.norm(c2f(net, x, i % 2 == 0, i % 8 < 2 ? 5 : 3));
      if (i % 8 == 3) x = basic_block(net, net.norm(net.depthwise(x, 1)), 1, true);
    }
    net.backward(std::exchange(x, {}));
    const size_t peak = get_memory_info(device).peak - before;
    allocator.deallocate(taken);
    return std::pair(net.results(), peak);
  };
  // The first run's peak includes the check of its kernels.
  run(std::nullopt);
  launches = {};
  const auto [expected, peak] = run(std::nullopt);
  const int forward = std::exchange(launches, {}).fused_forward;
  EXPECT_TRUE(run(peak * 3 / 4).first == expected);
  EXPECT_GT(launches.fused_forward, forward + 10);
}

class Layers : public Module {
 public:
  Tensor operator()(const Tensor& x) const { return last_(silu(norm_(first_(x)))); }

 private:
  const nn::Conv2d& first_ = add<nn::Conv2d>("first", 16, 16, 3, Conv2dOptions{.padding = 1}, nn::Bias::kNo);
  const nn::BatchNorm& norm_ = add<nn::BatchNorm>("norm", 16);
  const nn::Conv2d& last_ = add<nn::Conv2d>("last", 16, 8, 1);
};

struct Training {
  explicit Training(bool captures = false) : captures(captures) {}

  void take_steps(int count) {
    for (int i = 0; i < count; ++i) captures ? captured() : step();
  }
  void step() const {
    const Tensor y = cast(layers(x), DType::kFloat32);
    mean(y * y).backward();
    optimizer.step();
  }
  Results values() const {
    Results all;
    for (const Parameter& parameter : layers.parameters()) all.push_back(parameter.value.to_vector());
    return all;
  }

  bool captures;
  Layers layers;
  optim::Sgd optimizer{layers.parameters(), {.lr = 0.1, .momentum = 0.9}};
  Tensor x = Net().input(DType::kBFloat16).detach();
  Captured<std::function<void()>> captured{[this] { step(); }};
};

TEST_F(Fusion, CapturingAndResumingGiveTheSameBits) {
  const DeviceScope on(find_device("fused:0"));
  seed_weights(0);
  Training eager;
  eager.take_steps(8);
  // The first layer's input needs no gradient, so only its forward pass is fused.
  EXPECT_EQ(counted().all(), (Launches{2 * 8, 8, 0, 0, 0, 8}.all()));

  seed_weights(0);
  Training captured(true);
  captured.take_steps(6);
  EXPECT_GE(captured.captured.stats().graph_replays, 2) << captured.captured.stats().obstacle;
  const test::ScratchFolder folder;
  save_checkpoint(folder.path() / "last.safetensors", captured.layers, {captured.optimizer});
  Training resumed;
  load_checkpoint(folder.path() / "last.safetensors", resumed.layers, {resumed.optimizer});
  resumed.take_steps(2);
  EXPECT_EQ(resumed.values(), eager.values());
}

// The emulator runs a graph's nodes as far out of their order as its edges allow.
TEST_F(Fusion, BranchesOfAGraphGiveTheSameBits) {
  const DeviceScope on(find_device("fused:0"));
  const auto train = [](bool captures) {
    seed_weights(0);
    const std::array<Layers, 3> branches;
    std::vector<Parameter> parameters;
    for (const Layers& branch : branches) std::ranges::copy(branch.parameters(), std::back_inserter(parameters));
    const Tensor x = Net().input(DType::kBFloat16).detach();
    const Tensor gradient = full({2, 7, 23, 8}, 0.01F, DType::kBFloat16);
    const std::function<void()> step = [&] {
      const std::vector<Tensor> results{branches[0](x), branches[1](x), branches[2](x)};
      (results[0] * results[1] + results[2]).backward(gradient);
    };
    Captured<std::function<void()>> captured{step};
    for (int i = 0; i < 5; ++i) captures ? captured() : step();
    EXPECT_EQ(captured.stats().graph_replays > 0, captures);
    Results all;
    for (const Parameter& each : parameters) {
      all.push_back((each.value.requires_grad() ? each.value.grad() : each.value).to_vector());
    }
    return all;
  };
  EXPECT_EQ(train(true), train(false));
}

TEST_F(Fusion, TuningOverrulesTheFixedRuleBothWays) {
  const Device device = find_device("contrary:0");
  const DeviceScope on(device);
  const auto fuses = [&](const Layer& layer) {
    const TrainingScope training;
    const ConvFusion fusion = runtime::conv_fusion(device, shape_of(layer, 1, 20, 60), DType::kBFloat16);
    return std::pair(fusion.forward, fusion.weight_parts > 0);
  };
  const auto is_direct = [] {
    launches = {};
    Net net;
    net.conv(zeros({2, 80, 80, 3}, DType::kBFloat16) + 1.0F, 64, 3, 2).to_vector();
    return launches.convolutions[0] == 0;
  };
  const Layer narrow{24, 24, 3};
  const Layer wide{400, 16, 1};
  EXPECT_EQ(fuses(narrow), std::pair(true, true));
  EXPECT_FALSE(fuses(wide).second);
  EXPECT_TRUE(is_direct());

  const RunLength length(kStepsThatRepayTuning);
  EXPECT_EQ(fuses(narrow), std::pair(false, false));
  EXPECT_TRUE(fuses(wide).second);
  is_direct();
  EXPECT_FALSE(is_direct());
}

TEST_F(Fusion, AWatchHearsOfAGradientOnlyOnceItsPartsAreAdded) {
  const DeviceScope on(find_device("fused:0"));
  Net net;
  Tensor x = cast(net.leaf({1, 8, 20, 64}, -1, 1), DType::kBFloat16);
  for (int i = 0; i < 12; ++i) x = net.block(x, i == 11 ? 64 : 8, 1);
  const std::vector<Tensor> leaves(net.leaves.rbegin(), net.leaves.rend());
  Results heard;
  const GradientWatch watch(leaves, [&](size_t ready) {
    while (heard.size() < ready) heard.push_back(leaves[heard.size()].grad().to_vector());
  });
  net.backward(x);
  EXPECT_EQ(launches.fused_backward, 12);
  EXPECT_EQ(launches.shared["AddParts"], 2);
  ASSERT_EQ(heard.size(), leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) EXPECT_EQ(heard[i], leaves[i].grad().to_vector()) << i;
}

TEST_F(Fusion, ASecondBackwardThroughABatchNormIsRefused) {
  const DeviceScope on(find_device("fused:0"));
  Net net;
  const Tensor shared = net.block(net.input(DType::kBFloat16), 16);
  const Tensor first = net.conv(shared, 16);
  net.backward(net.conv(shared, 16));
  EXPECT_THROW(net.backward(first), InvalidArgument);
}

TEST_F(Fusion, AKernelThatDiffersFromTheLibraryIsNeverUsed) {
  std::vector<std::string> warnings;
  set_log_sink([&](LogLevel /*level*/, std::string_view text) { warnings.emplace_back(text); });
  // Each spoils one value, of a layer with its own number of channels.
  fault = [](const FusedCall& call) {
    const auto negate = [](const Matrix& matrix) { kernels::store(matrix, 0, 3, -1 - load<float>(matrix, 0, 3)); };
    if (call.pass == FusedPass::kForward) {
      const auto& kernel = *static_cast<const FusedConvForward*>(call.arguments);
      if (kernel.shape.out_channels == 8) negate(kernel.y);
      if (kernel.shape.out_channels == 16 && kernel.has_statistics()) kernel.statistics.parameters.out.mean[5] += 1;
      if (kernel.shape.out_channels == 24) throw DeviceError("too many resources requested for launch");
    } else {
      const auto& kernel = *static_cast<const FusedConvBackward*>(call.arguments);
      if (kernel.shape.out_channels == 8) negate(kernel.dx);
      if (kernel.shape.out_channels == 16) kernel.weight_parts[7] = NAN;
      if (kernel.shape.out_channels == 24) kernels::store(kernel.input_norm.dgamma, 0, 1, 100.0F);
    }
  };
  const Model model = [](Net& net, Tensor x) {
    for (const int out : {8, 16, 24}) x = net.block(x, out, 1);
    return x;
  };
  const Results expected = train_once(find_device("unfused:0"), DType::kBFloat16, model);
  for (int run = 0; run < 2; ++run) EXPECT_EQ(train_once(find_device("faulty:0"), DType::kBFloat16, model), expected);
  EXPECT_EQ(launches.fused_forward + launches.fused_backward, 0);
  ASSERT_EQ(warnings.size(), 6U);
  EXPECT_THAT(warnings[0], testing::HasSubstr("forward kernel for a bfloat16 1x1 convolution from 16 to 8 channels"));
  EXPECT_THAT(warnings[4], testing::HasSubstr("too many resources"));
}

TEST_F(Fusion, ADirectKernelThatDiffersFromTheLibraryIsNeverUsed) {
  std::vector<std::string> warnings;
  set_log_sink([&](LogLevel /*level*/, std::string_view text) { warnings.emplace_back(text); });
  direct_fault = [](const DirectConv& kernel) {
    if (const auto* halving = std::get_if<Depthwise<2, false>>(&kernel)) halving->images.strips.data[5] ^= 0x4000;
  };
  const auto infer = [](const char* device, int stride) {
    const DeviceScope on(find_device(device));
    const NoGradScope no_grad;
    Net net;
    return net.depthwise(net.input(DType::kFloat16), stride).to_vector();
  };
  EXPECT_EQ(infer("faulty:0", 1), infer("fused:0", 1));
  EXPECT_THAT(warnings, testing::IsEmpty());
  EXPECT_LT(relative_distance(infer("faulty:0", 2), infer("fused:0", 2)), 0x1p-10);
  launches = {};
  infer("faulty:0", 2);
  EXPECT_EQ(std::pair(launches.direct, launches.convolutions[0]), std::pair(0, 1));
  EXPECT_THAT(warnings,
              testing::ElementsAre(testing::HasSubstr("forward kernel for a float16 3x3 convolution of each")));
}

}  // namespace
}  // namespace berth::kernels::cuda

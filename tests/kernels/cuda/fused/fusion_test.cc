// Networks of users' own ops, on devices with the fused kernels.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "berth/berth.h"
#include "berth/core/gradient_watch.h"
#include "berth/core/host_tensor.h"
#include "berth/host/log.h"
#include "berth/runtime/aside.h"
#include "kernels/shared/fused_conv.h"
#include "kernels/tuning.h"
#include "runtime/launch.h"
#include "tests/kernels/cuda/fused/devices.h"
#include "tests/kernels/cuda/fused/layers.h"
#include "tests/kernels/cuda/steps.h"
#include "tests/support/gpu.h"
#include "tests/support/scratch_folder.h"

namespace berth::kernels::cuda {
namespace {

using Results = std::vector<std::vector<float>>;

// Makes its parameters as its layers are called, with the same values on every device.
class Net {
 public:
  Tensor leaf(const Shape& shape, float low, float high) {
    return leaves.emplace_back(uniform(shape, low, high, random_).set_requires_grad());
  }
  Tensor input(DType dtype, int64_t channels = 16) { return cast(leaf({2, 7, 23, channels}, -1, 1), dtype); }
  Tensor weights(int64_t in, int64_t out, int kernel) {
    const auto reach = static_cast<float>(2 / std::sqrt(in) / kernel);
    return leaf({out, kernel, kernel, in}, -reach, reach);
  }

  Tensor conv(const Tensor& x, int64_t out, int kernel = 3, int stride = 1, bool has_bias = false) {
    const Tensor bias = has_bias ? leaf({out}, -1, 1) : Tensor();
    return conv2d(x, weights(x.size(3), out, kernel), bias, {.stride = stride, .padding = kernel / 2});
  }
  Tensor depthwise(const Tensor& x, int stride) {
    const auto groups = static_cast<int>(x.size(3));
    return conv2d(x, weights(1, groups, 3), {}, {.stride = stride, .padding = 1, .groups = groups});
  }
  Tensor bytes() { return cast(uniform({2, 15, 43, 3}, 0, 255, random_), DType::kUInt8); }
  Tensor norm(const Tensor& x, const BatchNormOptions& options = {.activation = Activation::kSilu}) {
    const Shape channels{x.size(3)};
    const Tensor gamma = leaf(channels, 0.5F, 1.5F);
    const Tensor beta = leaf(channels, -0.5F, 0.5F);
    const ChannelStatistics running{full(channels, 0.1F), full(channels, 0.9F)};
    statistics_.insert(statistics_.end(), {running.mean, running.variance});
    return batch_norm(x, gamma, beta, running, options);
  }
  Tensor block(const Tensor& x, int64_t out, int kernel = 3, const Tensor& into = {}, const Tensor& residual = {}) {
    return norm(conv(x, out, kernel), {.activation = Activation::kSilu, .residual = residual, .into = into});
  }

  void backward(const Tensor& y) { y.backward(cast(uniform(y.shape(), -0.5F, 1, random_), y.dtype())); }

  // The gradients and the running statistics.
  Results results() const {
    Results all;
    for (const Tensor& each : leaves) {
      if (each.grad().defined()) all.push_back(each.grad().to_vector());
    }
    for (const Tensor& each : statistics_) all.push_back(each.to_vector());
    return all;
  }

  std::vector<Tensor> leaves;

 private:
  Random random_{1};
  std::vector<Tensor> statistics_;
};

using Model = std::function<Tensor(Net&, const Tensor&)>;

Results train_once(const Device& device, DType dtype, const Model& model) {
  const DeviceScope on(device);
  Net net;
  const Tensor y = model(net, net.input(dtype));
  net.backward(y);
  Results all = net.results();
  all.push_back(y.to_vector());
  return all;
}

// How many times the fused and the separate kernels run.
struct Launches {
  int fused_forward;
  int fused_backward;
  int statistics;
  int apply;
  int sums;
  int data_gradient;

  std::vector<int> all() const { return {fused_forward, fused_backward, statistics, apply, sums, data_gradient}; }
};

Launches counted() {
  auto& shared = launches.shared;
  return {launches.fused_forward,
          launches.fused_backward,
          shared["NormFromBatch"],
          shared["NormApply"] + shared["NormSum"],
          shared["NormParameterGradient"] + shared["NormResultGradient"],
          shared["NormDataGradient"]};
}

struct Network {
  const char* name;
  Launches expected;
  Model model;
};

Tensor channels(const Tensor& x, int64_t begin, int64_t end) { return slice(x, 3, begin, end); }

// As in YOLOv8. With a kernel of 5, the libraries run the bottlenecks.
Tensor c2f(Net& net, const Tensor& x, bool has_shortcut, int kernel = 3) {
  const Tensor joined = empty({x.size(0), x.size(1), x.size(2), 32}, x.dtype());
  std::vector<Tensor> parts{net.block(x, 16, 1, channels(joined, 0, 16))};
  Tensor latest = channels(parts[0], 8, 16);
  for (const int first : {16, 24}) {
    latest = net.block(net.block(latest, 8, kernel), 8, kernel, channels(joined, first, first + 8),
                       has_shortcut ? latest : Tensor());
    parts.push_back(latest);
  }
  return net.conv(concat(parts, 3), 16, 1);
}

// As in ResNet, with a projection if it is strided. The sum is an op of its own, or the batch norm's option.
Tensor basic_block(Net& net, const Tensor& x, int stride, bool adds_itself) {
  const Tensor shortcut = stride == 1 ? x : net.norm(net.conv(x, 16, 3, stride), {});
  const Tensor raw = net.conv(relu(net.norm(net.conv(x, 16, 3, stride), {})), 16);
  return relu(adds_itself ? shortcut + net.norm(raw, {}) : net.norm(raw, {.residual = shortcut}));
}

const Network kNetworks[] = {
    {"ResNet",
     {5, 3, 0, 2, 3, 2},
     [](Net& net, const Tensor& x) { return basic_block(net, basic_block(net, x, 1, true), 2, false); }},
    {"TheSumBeforeItsActivationIsUsedToo",
     {1, 0, 0, 3, 3, 3},
     [](Net& net, const Tensor& x) {
       const Tensor plain = net.norm(net.conv(x, 16), {});
       const Tensor sum = plain + x;
       const Tensor limited = relu6(sum);
       return limited + silu(sum) + plain;
     }},
    {"Depthwise",
     {4, 4, 0, 0, 0, 0},
     [](Net& net, const Tensor& x) {
       return net.conv(net.norm(net.depthwise(net.norm(net.depthwise(net.block(x, 40, 1), 1)), 2)), 16, 1);
     }},
    {"StemFromBytes",
     {2, 2, 0, 0, 0, 0},
     [](Net& net, const Tensor& x) {
       return net.conv(net.norm(net.conv(affine(net.bytes(), 1 / 255.0F, -0.5F, x.dtype()), 16, 3, 2)), 16);
     }},
    {"StemOfAnImageWithAGradient",
     {2, 1, 0, 0, 0, 1},
     [](Net& net, const Tensor& x) { return net.conv(net.norm(net.conv(channels(x, 1, 4), 16, 7, 2)), 16); }},
    {"SlicesForTheLibraries", {2, 2, 4, 9, 5, 4}, [](Net& net, const Tensor& x) { return c2f(net, x, false, 5); }},
    {"ResidualsForTheLibraries", {2, 2, 4, 13, 5, 4}, [](Net& net, const Tensor& x) { return c2f(net, x, true, 5); }},
    {"Chain",
     {3, 3, 0, 0, 0, 0},
     [](Net& net, const Tensor& x) { return net.conv(net.norm(net.conv(net.block(x, 16), 32, 3, 2)), 8, 1, 1, true); }},
    {"SeparateActivations",
     {4, 4, 0, 0, 0, 0},
     [](Net& net, Tensor x) {
       for (const auto activation : {silu, relu, relu6}) x = activation(net.norm(net.conv(x, 16), {}));
       return net.conv(x, 16);
     }},
    {"BeforeAndAfterTheActivation",
     {3, 2, 0, 0, 1, 2},
     [](Net& net, const Tensor& x) {
       const Tensor before = net.norm(net.conv(x, 16), {});
       const Tensor after = net.conv(silu(before), 16);
       return after + net.conv(before, 16);
     }},
    {"Concatenation", {6, 6, 0, 0, 2, 0}, [](Net& net, const Tensor& x) { return c2f(net, x, false); }},
    {"Residuals", {6, 6, 0, 7, 3, 0}, [](Net& net, const Tensor& x) { return c2f(net, x, true); }},
    {"ResidualOfTheLayersOwnInput",
     {2, 2, 0, 1, 1, 1},
     [](Net& net, const Tensor& x) {
       const Tensor first = net.block(x, 16);
       return net.block(first, 16, 3, {}, first);
     }},
    {"ResidualMadeAfterTheConvolution",
     {2, 1, 0, 1, 2, 1},
     [](Net& net, const Tensor& x) {
       const Tensor raw = net.conv(x, 16);
       const Tensor shortcut = net.block(x, 16, 1);
       return net.norm(raw, {.activation = Activation::kSilu, .residual = shortcut});
     }},
    {"SeveralConsumers",
     {3, 3, 0, 1, 0, 0},
     [](Net& net, const Tensor& x) {
       const Tensor shared = net.block(x, 16);
       const Tensor first = net.conv(shared, 16);
       const Tensor second = net.conv(shared, 16, 1);
       return first + second + shared;
     }},
    {"AnotherConsumerComesFirst",
     {2, 2, 0, 1, 1, 0},
     [](Net& net, const Tensor& x) {
       const Tensor shared = net.block(x, 16);
       const Tensor doubled = shared * 2.0F;
       return net.conv(shared, 16) + doubled;
     }},
    {"TheRawResultIsUsedToo",
     {2, 1, 0, 0, 0, 1},
     [](Net& net, const Tensor& x) {
       const Tensor raw = net.conv(x, 16);
       const Tensor y = net.conv(net.norm(raw), 16);
       return y + raw;
     }},
    {"CopiedAndUnalignedConcatenations",
     {3, 3, 0, 4, 2, 0},
     [](Net& net, const Tensor& x) {
       const Tensor first = net.block(x, 16);
       const Tensor second = net.block(x, 16);
       const Tensor aligned = net.conv(concat({second, first}, 3), 16, 1);
       return aligned + net.conv(concat({channels(first, 3, 15), channels(second, 0, 4)}, 3), 16);
     }},
    {"GradientsInUnalignedSlices",
     {2, 1, 0, 2, 2, 2},
     [](Net& net, const Tensor& x) {
       const Tensor first = net.block(x, 16);
       const Tensor second = net.block(first, 16);
       return concat({channels(x, 0, 3), first, second}, 3);
     }},
    {"BiasAndRunningStatistics",
     {1, 1, 0, 0, 0, 1},
     [](Net& net, const Tensor& x) {
       const Tensor raw = net.conv(x, 16, 3, 1, true);
       return net.conv(net.norm(raw, {.training = false, .activation = Activation::kSilu}), 16);
     }},
    {"SharedAndComputedWeights",
     {4, 4, 0, 1, 1, 0},
     [](Net& net, Tensor x) {
       const Tensor weights = net.weights(16, 16, 3);
       for (int i = 0; i < 4; ++i) x = net.norm(conv2d(x, i == 1 ? weights * 0.5F : weights, {}, {.padding = 1}));
       return x;
     }},
    {"FrozenWeights",
     {3, 2, 0, 0, 1, 1},
     [](Net& net, const Tensor& x) {
       const Tensor frozen = net.weights(16, 16, 3).detach();
       return net.conv(net.norm(conv2d(net.block(x, 16), frozen, {}, {.padding = 1})), 16);
     }},
    {"OddChannelsInBetween",
     {2, 2, 2, 4, 2, 2},
     [](Net& net, const Tensor& x) { return net.conv(net.block(net.block(net.block(x, 16), 13), 16), 16); }},
    {"NoBatchNorm", {0, 0, 0, 0, 0, 0}, [](Net& net, const Tensor& x) { return net.conv(silu(net.conv(x, 16)), 16); }}};

class Networks : public EmulatedTest, public testing::WithParamInterface<std::string> {};

// Fusing leaves out some roundings and moves others, so it may not be much further from float32 than the separate
// kernels are.
TEST_P(Networks, AreAsAccurateAsWithTheSeparateKernels) {
  if (GetParam() == "Gpu") {
    if (const auto reason = test::reason_to_skip_gpu()) GTEST_SKIP() << *reason;
  }
  for (const Network& network : kNetworks) {
    SCOPED_TRACE(network.name);
    const Results exact = train_once(find_device("unfused:0"), DType::kFloat32, network.model);
    const Results on_cpu = train_once(Device("cpu"), DType::kFloat32, network.model);
    const Results separate = train_once(find_device("unfused:0"), DType::kFloat16, network.model);
    launches = {};
    const Results fused = train_once(find_device(GetParam() + ":0"), DType::kFloat16, network.model);
    if (GetParam() != "Gpu") {
      EXPECT_EQ(counted().all(), network.expected.all()) << testing::PrintToString(launches.shared);
    }
    ASSERT_EQ(fused.size(), exact.size());
    for (size_t i = 0; i < exact.size(); ++i) {
      EXPECT_LT(relative_distance(fused[i], exact[i]), 2 * relative_distance(separate[i], exact[i]) + 0x1p-11) << i;
      // The CPU fuses too, and in float32 that only reorders sums.
      EXPECT_LT(relative_distance(on_cpu.at(i), exact[i]), 0x1p-14) << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Networks, testing::Values("Fused", "Gpu"), [](const auto& info) { return info.param; });

// No program can tell that a write was deferred.
class Deferring : public EmulatedTest {
 protected:
  void SetUp() override {
    EmulatedTest::SetUp();
    if (IsSkipped()) return;
    on_.emplace(find_device("fused:0"));
    x_ = Net().input(DType::kBFloat16);
  }

  // Each call gives the same values.
  Tensor normalized(const Tensor& raw, const Tensor& into = {}) const {
    return Net().norm(raw, {.activation = Activation::kSilu, .into = into});
  }

  std::optional<DeviceScope> on_;
  Tensor x_;
};

TEST_F(Deferring, AChangeToAnInputComesAfterTheWrite) {
  Net net;
  const Tensor weights = net.weights(16, 16, 1);
  const Tensor bias = net.leaf({16}, -1, 1);
  for (const Tensor& changed : {weights, bias, x_}) {
    const std::vector<float> expected = conv2d(x_, weights, bias).to_vector();
    const Tensor y = conv2d(x_, weights, bias);
    const NoGradScope no_grad;
    changed.fill(0.25F);
    EXPECT_EQ(y.to_vector(), expected);
  }

  const Tensor raw = net.input(DType::kBFloat16);
  const std::vector<float> expected = normalized(raw).to_vector();
  const Tensor y = normalized(raw);
  const NoGradScope no_grad;
  raw.fill(0);
  EXPECT_EQ(y.to_vector(), expected);
}

TEST_F(Deferring, AChangeToTheResultStays) {
  const Tensor buffer = zeros({2, 7, 23, 32}, DType::kBFloat16);
  const Tensor first = normalized(x_, channels(buffer, 0, 16));
  const Tensor second = normalized(x_, channels(buffer, 16, 32));
  {
    const NoGradScope no_grad;
    channels(buffer, 8, 24).fill(3);
  }
  const Tensor expected = normalized(x_).detach();
  EXPECT_EQ(channels(first, 0, 8).to_vector(), channels(expected, 0, 8).to_vector());
  EXPECT_THAT(channels(buffer, 8, 24).to_vector(), testing::Each(3));
  // A convolution sees the change too, and does not normalise those channels itself.
  const Tensor weights = Net().weights(16, 16, 1);
  EXPECT_EQ(conv2d(second, weights).to_vector(), conv2d(second.detach(), weights).to_vector());
}

TEST_F(Deferring, EveryWayToReadSeesTheResult) {
  const auto bits = [](const auto& tensor) {
    std::vector<std::byte> bytes(2 * tensor.numel());
    tensor.read(bytes);
    return bytes;
  };
  const std::vector<std::byte> expected = bits(normalized(x_));
  const auto is_at = [&](const void* address) { return std::memcmp(address, expected.data(), expected.size()) == 0; };
  EXPECT_EQ(bits(copy_to_host(std::array{normalized(x_)})[0]), expected);
  EXPECT_EQ(bits(to(normalized(x_), Device("cpu"))), expected);
  EXPECT_TRUE(is_at(address_of(normalized(x_), Access::kRead)));

  // An address that was taken earlier shows it too.
  const Tensor buffer = zeros(x_.shape(), x_.dtype());
  const void* address = address_of(buffer, Access::kRead);
  normalized(x_, buffer);
  EXPECT_TRUE(is_at(address));

  const Tensor shared = normalized(x_);
  std::vector<std::jthread> readers;
  readers.reserve(4);
  for (int i = 0; i < 4; ++i) readers.emplace_back([&] { EXPECT_EQ(bits(shared), expected); });
}

TEST_F(Deferring, AWriteOnTheSideStreamIsRepeatedForTheMainOne) {
  const Tensor y = normalized(x_);
  Tensor doubled;
  const Aside aside(y.device(), [&] { doubled = y + y; });
  EXPECT_EQ(counted().apply, 1);
  const Tensor again = y + y;
  const Tensor once_more = y + y;
  EXPECT_EQ(counted().apply, 2);
}

TEST_F(Deferring, AChangeToAResidualComesAfterTheSum) {
  for (const bool shares_storage : {false, true}) {
    const auto sum_of = [&](bool changes) {
      const Tensor buffer = full({2, 7, 23, 32}, 2, DType::kBFloat16);
      const Tensor residual = channels(buffer, 0, 16);
      const Tensor y =
          Net().norm(x_, {.residual = residual, .into = shares_storage ? channels(buffer, 16, 32) : Tensor()});
      if (changes) residual.fill(5);
      return y.to_vector();
    };
    EXPECT_EQ(sum_of(true), sum_of(false));
  }

  // A residual that is a batch norm's result keeps its values when that batch norm's input changes.
  const Tensor raw = Net().input(DType::kBFloat16);
  const Tensor residual = normalized(raw);
  const Tensor expected = Net().norm(x_, {.residual = residual.detach()});
  {
    const NoGradScope no_grad;
    raw.fill(0);
  }
  EXPECT_EQ(Net().norm(x_, {.residual = residual}).to_vector(), expected.to_vector());
}

TEST_F(Deferring, AStemsBytesMayChangeBeforeTheBackwardPass) {
  const auto train = [](bool changes) {
    Net net;
    const Tensor bytes = net.bytes();
    const Tensor y = net.norm(net.conv(affine(bytes, 1 / 255.0F, 0, DType::kBFloat16), 16, 3, 2));
    if (changes) bytes.fill(9);
    net.backward(y);
    return net.results();
  };
  const Results expected = train(false);
  EXPECT_EQ(launches.shared["Elementwise<Affine>"], 0);
  EXPECT_EQ(train(true), expected);
}

TEST_F(Deferring, LeavesNoMemoryBehind) {
  const size_t before = get_memory_info(x_.device()).current;
  {
    Net net;
    const Tensor abandoned = c2f(net, x_, true);
    const Tensor buffer = zeros({2, 7, 23, 32}, DType::kBFloat16);
    const Tensor unwritten = net.norm(x_, {.residual = channels(buffer, 0, 16), .into = channels(buffer, 16, 32)});
  }
  EXPECT_EQ(get_memory_info(x_.device()).current, before);
}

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

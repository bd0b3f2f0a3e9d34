// Which layers of a network are fused, and how accurate it then is.
#include <gmock/gmock.h>

#include <algorithm>

#include "tests/kernels/cuda/fused/net.h"
#include "tests/kernels/cuda/steps.h"
#include "tests/support/gpu.h"

namespace berth::kernels::cuda {
namespace {

struct Network {
  const char* name;
  Launches expected;
  Model model;
};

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

}  // namespace
}  // namespace berth::kernels::cuda

// No program can tell that a write was deferred.
#include <gmock/gmock.h>

#include <cstring>
#include <thread>

#include "berth/core/host_tensor.h"
#include "berth/runtime/aside.h"
#include "runtime/launch.h"
#include "tests/kernels/cuda/fused/net.h"

namespace berth::kernels::cuda {
namespace {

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

}  // namespace
}  // namespace berth::kernels::cuda

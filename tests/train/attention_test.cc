// The attention layers' cache and grouped heads, and the ops that share a norm's kernel.
#include <gmock/gmock.h>

#include "berth/berth.h"
#include "tests/support/errors.h"

namespace berth {
namespace {

class Attention : public testing::Test {
 protected:
  Attention() { seed_weights(0); }

  Tensor noise(const Shape& shape) { return uniform(shape, -1, 1, random_); }
  static float distance(const Tensor& a, const Tensor& b) { return max(abs(a - b)).item(); }

 private:
  DeviceScope on_{"cpu"};
  Random random_{0};
};

// Gives the layer a prompt, some single tokens, and the rest at once.
Tensor in_pieces(const nn::TransformerEncoderLayer& layer, const Tensor& x) {
  nn::KeyValueCache cache;
  std::vector<Tensor> pieces;
  for (const int64_t end : {2, 3, 4, 5, 6, 13}) pieces.push_back(layer(slice(x, 1, cache.length(), end), cache));
  return concat(pieces, 1);
}

TEST_F(Attention, ACacheGivesTheResultsAndGradientsOfTheWholeSequence) {
  for (const int64_t key_value_heads : {0, 2, 1}) {
    const nn::TransformerEncoderLayer layer(16, 4,
                                            {.feedforward = 8, .dropout = 0, .key_value_heads = key_value_heads});
    const Tensor x = noise({2, 13, 16}).set_requires_grad();
    const Tensor difference = layer(x, {.causal = true}) - in_pieces(layer, x);
    EXPECT_LT(max(abs(difference)).item(), 1e-5);
    difference.backward(noise(x.shape()));
    EXPECT_LT(max(abs(x.grad())).item(), 1e-5);
    const NoGradScope no_grad;
    EXPECT_LT(distance(layer(x, {.causal = true}), in_pieces(layer, x)), 1e-5);
  }
}

TEST_F(Attention, CopiesOfACacheGoOnByThemselves) {
  const auto token = [](float value) { return ones({1, 1, 1}) * value; };
  nn::KeyValueCache first;
  const Tensor before = first.append(token(1), token(1)).first;
  nn::KeyValueCache second = first;
  const Tensor keys = first.append(token(2), token(2)).first;
  EXPECT_TRUE(overlap(before, keys));
  EXPECT_THAT(second.append(token(3), token(4)).second.to_vector(), testing::ElementsAre(1, 4));
  EXPECT_THAT(keys.to_vector(), testing::ElementsAre(1, 2));
  first.clear();
  EXPECT_EQ(first.length(), 0);
}

TEST_F(Attention, ARefusedCallLeavesTheCacheAsItWas) {
  const nn::MultiheadAttention layer(8, 2);
  const NoGradScope no_grad;
  nn::KeyValueCache cache;
  const Tensor x = noise({2, 4, 8});
  layer(slice(x, 1, 0, 3), cache);
  EXPECT_ERROR(InvalidArgument, layer(noise({1, 1, 8}), cache), "KeyValueCache", "[1, 2, 1, 4]", "[2, 2, 1, 4]");
  EXPECT_ERROR(InvalidArgument, layer(noise({2, 1, 8}), cache, {.key_padding = zeros({2, 1})}), "[2, 4]");
  EXPECT_LT(distance(layer(slice(x, 1, 3, 4), cache), slice(layer(x), 1, 3, 4)), 1e-6);
}

TEST_F(Attention, GroupedHeadsHaveSmallerProjections) {
  const nn::MultiheadAttention layer(16, 4, 0, nn::Bias::kYes, 1);
  EXPECT_EQ(layer.state_dict().at("in_proj_weight").shape(), (Shape{24, 16}));
  const Tensor x = noise({2, 5, 16});
  EXPECT_LT(distance(layer(x), layer(x, x * 1, x * 1)), 1e-6);
  EXPECT_ERROR(InvalidArgument, nn::MultiheadAttention(16, 4, 0, nn::Bias::kYes, 3), "3 key and value heads",
               "4 heads");
}

TEST_F(Attention, LongSequencesGiveWhatProductsAndASoftmaxDo) {
  const Tensor q = (noise({2, 4, 130, 24}) * 4).set_requires_grad();
  const Tensor k = noise({2, 2, 1101, 24}).set_requires_grad();
  const Tensor v = noise({2, 2, 1101, 40}).set_requires_grad();
  const Tensor all = ones({1}) > 0;
  for (const AttentionOptions& options : {AttentionOptions(), {.causal = true, .offset = 450}}) {
    AttentionOptions masked = options;
    masked.mask = all;
    const Tensor difference = attention(q, k, v, options) - attention(q, k, v, masked);
    EXPECT_LT(max(abs(difference)).item(), 1e-5);
    difference.backward(noise(difference.shape()));
    for (const Tensor& x : {q, k, v}) EXPECT_LT(max(abs(x.grad())).item(), 1e-5);
  }
}

// Looking at a value makes the op write it, which keeps the next one from doing so.
TEST_F(Attention, JoiningASumAndACastToANormChangesNoBit) {
  const Tensor stream = noise({3, 7, 24});
  const Tensor branch = cast(noise({3, 7, 24}), DType::kBFloat16);
  const Tensor weights = noise({24, 24});
  const Tensor gamma = noise({24});
  for (const bool is_used_twice : {false, true}) {
    const auto run = [&](bool looks) {
      const MixedPrecisionScope mixed(DType::kBFloat16);
      const Tensor x = (stream * 1).set_requires_grad();
      const Tensor sum = x + branch;
      if (looks) sum.to_vector();
      const Tensor normal = rms_norm(sum, gamma);
      if (looks) normal.to_vector();
      const Tensor y = (is_used_twice ? normal : sum) + linear(normal, weights);
      y.backward(stream);
      return concat({sum, normal, y, x.grad()}, 0).to_vector();
    };
    EXPECT_EQ(run(false), run(true));
  }
}

TEST_F(Attention, ASumAndANormThatWaitAreOfTheirOperandsAtTheCall) {
  const MixedPrecisionScope mixed(DType::kBFloat16);
  const Tensor x = constant({1, 3}, {1, 2});
  const Tensor gamma = ones({2});
  const Tensor sum = x + cast(x, DType::kBFloat16);
  const Tensor normal = layer_norm(x, gamma, {}, 0);
  gamma.fill(7);
  x.fill(0);
  EXPECT_THAT(sum.to_vector(), testing::ElementsAre(2, 6));
  EXPECT_THAT(normal.to_vector(), testing::ElementsAre(-1, 1));
  const Tensor changed = layer_norm(sum, {}, {}, 0);
  changed.fill(2);
  EXPECT_EQ(linear(changed, ones({1, 2})).item(), 4);
}

}  // namespace
}  // namespace berth

// Exports every op that has an ONNX form. compare.py runs the files in ONNX Runtime.
#include <gmock/gmock.h>

#include <cmath>

#include "berth/berth.h"
#include "tests/support/errors.h"
#include "tests/support/onnx_file.h"
#include "tests/support/scratch_folder.h"

namespace berth {
namespace {

using Tensors = std::vector<Tensor>;
using test::OnnxFile;
using ::testing::ElementsAre;

// The same values in every call.
Tensor weights(const Shape& shape, float low = -1) {
  Random random(shape.numel());
  return uniform(shape, low, 1, random);
}

Tensor convolved(const Tensor& nchw) {
  return conv2d(permute(nchw, {0, 2, 3, 1}), weights({6, 3, 3, 4}), {}, {.padding = 1});
}

Tensor normalized(const Tensor& x, Activation activation, const Tensor& residual = {}) {
  const Shape channels{x.size(-1)};
  return batch_norm(x, weights(channels), weights(channels, -2), {weights(channels, -3), weights(channels, 0.5F)},
                    {.training = false, .activation = activation, .residual = residual});
}

// Each takes an NHWC image of six channels, which the file holds as NCHW.
std::map<std::string, std::function<Tensors(const Tensor&)>> cases() {
  return {
      {"unary",
       [](const Tensor& x) -> Tensors {
         return {
             abs(x),     exp(x),       log(abs(x) + 1),     sqrt(abs(x) + 1), pow(x, 3),      clamp(x, -0.5F, INFINITY),
             relu(x),    relu6(3 * x), leaky_relu(x, 0.2F), elu(x, 2),        gelu(x),        gelu_tanh(x),
             sigmoid(x), silu(x),      softplus(x),         tanh(x),          hardsigmoid(x), hardswish(x),
             1 - x,      softmax(x),   log_softmax(x, 1),   dropout(x, 0, {})};
       }},
      {"binary",
       [](const Tensor& x) -> Tensors {
         const Tensor row = mean(x, {0, 1});
         return {x + weights({6}),
                 row - x,
                 x * row,
                 2 / (abs(x) + 1),
                 maximum(x, 0.25),
                 minimum(row, x),
                 where(logical_or(x > 0.5, logical_not(x >= -0.5)), x, 7),
                 logical_and(x < row, x <= 1),
                 argmax(x, -1) + 2 == 3,
                 argmin(x, 1, true) != 0,
                 cast(4 * x, DType::kInt32),
                 (x > 0) * x};
       }},
      {"reductions",
       [](const Tensor& x) -> Tensors {
         return {sum(x),    sum(x, {1, -1}), mean(x),        mean(x, 2, true),    max(x),
                 max(x, 1), min(x, {0, 2}),  var(x, {1, 2}), var(x, -1, true, 0), sum(x > 0, 3)};
       }},
      {"layout",
       [](const Tensor& x) -> Tensors {
         const Tensor tokens = reshape(x, {x.size(0), x.size(1) * x.size(2), 2, 3});
         return {slice(x, 1, 1, x.size(1) - 1),
                 select(x, 2, -1),
                 transpose(x, 1, 3),
                 unsqueeze(x, 1),
                 flatten(x, 1),
                 tokens,
                 reshape(transpose(tokens, 2, 3), x.shape()),
                 concat(split(x, 3, 4), -1),
                 stack({x, -x}, -2),
                 pad(x, 2, 1, 2, 0.5F),
                 broadcast_to(mean(x, 1, true), x.shape()),
                 contiguous(transpose(x, 0, 1)).detach(),
                 gather(x, 3, argmax(x, 3, true)),
                 index_select(x, -1, arange(3)),
                 embedding(argmax(x, 3), weights({6, 2}))};
       }},
      {"math",
       [](const Tensor& x) -> Tensors {
         const Tensor odd = 1 / round(x) - 1 / floor(x);
         Tensor y = x.clone();
         y *= sin(x);
         return {cos(y),
                 atan(x),
                 atan2(x, flip(x, 3)),
                 erf(x),
                 ceil(x),
                 trunc(x),
                 sign(x),
                 log1p(abs(x)),
                 expm1(x),
                 rsqrt(abs(x) + 1),
                 isnan(odd),
                 isinf(odd),
                 isfinite(odd),
                 masked_fill(x, x > 1, 2),
                 prod(x, 3),
                 logsumexp(x, {1, 3}),
                 any(x > 3, 3),
                 all(cast(round(x), DType::kBool), 2),
                 sum(cast(4 * x, DType::kInt64) * (int64_t{1} << 40), 1) > 0};
       }},
      {"indexing",
       [](const Tensor& x) -> Tensors {
         const auto [values, indices] = topk(x, 2);
         const Tensor two = from_integers({-1, 1}, {2});
         return {values,
                 indices,
                 sort(x, 1).values,
                 argsort(x, 3, true),
                 cumsum(x, 2),
                 cumsum(x > 0, -1),
                 flip(x, {1, 3}),
                 roll(x, -7, 2),
                 tril(x, 1),
                 triu(x > 0),
                 one_hot(indices, 6),
                 scatter(x, 3, indices, -values),
                 scatter(x, 3, indices, 1),
                 x[{0, Slice(1, {}, 2), kNewAxis, two}],
                 index_put(transpose(x, 0, 3), {two}, 3),
                 pad(x, {1, 2}, 2, 1, PadMode::kReflect),
                 pad(x, {2, -1}, 1, 2, PadMode::kCircular),
                 pad(x, 2, 1, 2, PadMode::kReplicate),
                 pixel_shuffle(concat({x, -x}, 3), 2),
                 pixel_unshuffle(upsample_nearest(x, 2), 2),
                 einsum("bhwc,bhvc->bwv", {x, x})};
       }},
      {"from_set_16",
       [](const Tensor& x) -> Tensors {
         const Tensor twice = from_integers({1, 1}, {2});
         const Tensor grid = slice(x, 3, 0, 2);
         return {scatter_add(x, 3, argmax(x, 3, true), x), index_add(x, 3, twice, grid),
                 index_put(transpose(x, 0, 3), {twice}, 2, true), grid_sample(x, grid),
                 grid_sample(x, grid, {.padding = GridSampleOptions::kBorder, .align_corners = true})};
       }},
      {"convolutions",
       [](const Tensor& x) -> Tensors {
         const Tensor y = conv2d(x, weights({4, 1, 3, 3}), weights({4}), {{2, 1}, {0, 2}, {1, 2}, 2});
         return {normalized(y, Activation::kSilu), normalized(x, Activation::kRelu6, x),
                 normalized(flatten(mean(x, {1, 2}), 1), Activation::kRelu),
                 conv_transpose2d(x, weights({6, 3, 2, 2}), weights({4}), {.stride = 2, .padding = {1, 0}, .groups = 2},
                                  {1, 0})};
       }},
      {"pools",
       [](const Tensor& x) -> Tensors {
         const Size2 twice(2 * static_cast<int>(x.size(1)), 2 * static_cast<int>(x.size(2)));
         return {max_pool2d(x),
                 max_pool2d(x, {.size = 3, .stride = 2, .padding = 1, .ceil_mode = true}),
                 avg_pool2d(x, {.size = {3, 2}, .padding = 1}),
                 avg_pool2d(x, {.size = 3, .stride = 1, .padding = 1, .count_include_pad = false}),
                 adaptive_avg_pool2d(x, 1),
                 adaptive_avg_pool2d(resize(x, {7, 5}), {3, 2}),
                 resize(x, twice, Interpolation::kNearest),
                 resize(x, {5, 9}, Interpolation::kBilinearAlignCorners),
                 upsample_nearest(x, 3)};
       }},
      {"transformer", [](const Tensor& x) -> Tensors {
         const Tensor q = reshape(x, {x.size(0), -1, 6});
         const Tensor scores = matmul(q, transpose(q, 1, 2));
         return {linear(q, weights({5, 6}), weights({5})),
                 matmul(q, weights({6})),
                 layer_norm(x, weights({6}), weights({6}, 0)),
                 layer_norm(q),
                 rms_norm(x, weights({6})),
                 attention(slice(q, 1, 2, q.size(1)), q, q, {.causal = true, .offset = 2}),
                 attention(transpose(reshape(q, {x.size(0), -1, 6, 1}), 1, 2),
                           transpose(reshape(q, {x.size(0), -1, 2, 1}), 1, 2),
                           transpose(reshape(q, {x.size(0), -1, 2, 1}), 1, 2)),
                 group_norm(x, 2, weights({6})),
                 attention(q, q, -q),
                 attention(q, q, q, {.causal = true, .scale = 0.1F}),
                 attention(q, q, q, {.mask = -scores}),
                 attention(q, q, q, {.mask = scores > 12})};
       }}};
}

class Onnx : public ::testing::Test {
 protected:
  DeviceScope on_{"cpu"};
  Tensor images_ = weights({1, 4, 6, 8});
  OnnxOptions dynamic_{.inputs = {{"images", {{0, "batch"}, {2, "height"}, {3, "width"}}}}};
};

// For compare.py, BERTH_TEST_ONNX_FOLDER gets each file, and beside it an input with Berth's results.
TEST_F(Onnx, EveryOpExportsWithFixedAndDynamicSizes) {
  const char* folder = std::getenv("BERTH_TEST_ONNX_FOLDER");
  for (const auto& [name, ops] : cases()) {
    const TensorFunction function = [&ops](const Tensors& inputs) { return ops(convolved(inputs[0])); };
    for (const auto& [dynamic, opset] : {std::pair{false, 13}, {true, 13}, {true, 11}, {true, 23}}) {
      OnnxOptions options = dynamic ? dynamic_ : OnnxOptions{.inputs = {{"images"}}};
      options.opset = opset;
      if (name == "from_set_16" && opset < 16) {
        EXPECT_ERROR(InvalidArgument, to_onnx(function, {images_}, options), "scatter_add", "operator set 16");
        options.opset = 16;
      }
      const std::string bytes = to_onnx(function, {images_}, options);
      const Tensor input = dynamic ? weights({3, 4, 10, 5}) : images_;
      const Tensors results = function({input});
      EXPECT_EQ(OnnxFile(bytes).ports.size(), 1 + results.size()) << name;
      if (folder == nullptr) continue;
      StateDict tensors{{"images", input}};
      for (size_t i = 0; i < results.size(); ++i) tensors[std::to_string(i)] = results[i];
      const std::string stem = std::string(folder) + "/" + name + (dynamic ? "_dynamic_" : "_") + std::to_string(opset);
      save_onnx(stem + ".onnx", bytes);
      save_safetensors(stem + ".safetensors", {.tensors = tensors});
    }
  }
}

TEST_F(Onnx, NchwCostsNoTransposeAndBatchNormFolds) {
  const auto network = [](const Tensor& x) {
    exp(x);  // No result needs it.
    return permute(max_pool2d(normalized(convolved(x), Activation::kRelu)), {0, 3, 1, 2});
  };
  EXPECT_THAT(OnnxFile(to_onnx(network, images_)).ports, ElementsAre("input 1 4 6 8", "output 1 6 3 4"));
  const OnnxFile file(to_onnx(network, images_, dynamic_));
  EXPECT_THAT(file.ports, ElementsAre("images batch 4 height width", "output batch 6 output_2 output_3"));
  EXPECT_EQ(file.nodes, (std::map<std::string, int>{{"Conv", 1}, {"Relu", 1}, {"MaxPool", 1}, {"Identity", 1}}));
}

TEST_F(Onnx, AModuleExportsOnlyInEvaluationMode) {
  nn::BatchNorm norm(8);
  EXPECT_ERROR(InvalidArgument, to_onnx(norm, images_), "batch_norm", "training mode");
  EXPECT_EQ(norm.state_dict().at("running_mean").to_vector(), std::vector<float>(8));
  norm.set_training(false);
  EXPECT_EQ(OnnxFile(to_onnx(norm, images_)).nodes.at("Mul"), 1);
}

TEST_F(Onnx, WhatWouldBeFrozenIsRefused) {
  const auto exported = [&](Tensor (*function)(const Tensor&)) { return to_onnx(function, images_, dynamic_); };
  EXPECT_ERROR(InvalidArgument, exported([](const Tensor& x) { return x * sum(x).item(); }), "no ONNX form");
  EXPECT_ERROR(InvalidArgument, exported([](const Tensor& x) { return mse_loss(x, x); }), "mse_loss", "no ONNX form");
  EXPECT_ERROR(InvalidArgument, exported([](const Tensor& x) { return x[x > 0]; }), "indexing by a mask",
               "no ONNX form");
  EXPECT_ERROR(InvalidArgument, exported([](const Tensor& x) { return cumprod(x, 1); }), "cumprod", "no ONNX form");
  EXPECT_ERROR(InvalidArgument, exported([](const Tensor& x) { return x + randn({1}, make_random_state(0)); }), "randn",
               "no ONNX form");
  const auto writes = [](const Tensor& x) {
    Tensor y = zeros(x.shape());
    y.copy_from(x);
    return y;
  };
  EXPECT_ERROR(InvalidArgument, exported(writes), "copy_from");
  const auto reads_buffer = [](const Tensor& x) {
    const Tensor buffer = zeros({x.size(0), x.size(1), x.size(2), 2 * x.size(3)});
    upsample_nearest(x, 1, slice(buffer, 3, 0, x.size(3)));
    return relu(buffer);
  };
  EXPECT_ERROR(InvalidArgument, exported(reads_buffer), "`into`");
  EXPECT_ERROR(InvalidArgument, exported([](const Tensor& x) { return x * x.size(0); }), "dynamic axis");
  EXPECT_ERROR(InvalidArgument, exported([](const Tensor& x) { return x + arange(x.size(3)); }), "add", "dynamic axis");
  EXPECT_ERROR(InvalidArgument, exported([](const Tensor& x) { return x.size(0) > 1 ? x : relu(x); }), "other ops");
  EXPECT_NO_THROW(sum(images_).item());
}

}  // namespace
}  // namespace berth

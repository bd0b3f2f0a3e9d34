// golden/make_layers.py makes the files that these read.
#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>

#include "examples/resnet18.h"
#include "tests/support/errors.h"
#include "tests/support/test_device.h"
#include "tests/train/golden.h"

namespace berth {
namespace {

using test::distance;
using test::golden;
using test::relative_distance;
using testing::ElementsAre;

struct Model : Module {
  using Block = nn::TransformerEncoderLayer;

  nn::Sequential& pictures = add<nn::Sequential>("pictures");
  nn::Embedding& words = add<nn::Embedding>("words", 6, 8, 1);
  nn::List<Block>& blocks = add<nn::List<Block>>("blocks", 2, 8, 2, nn::TransformerOptions{.feedforward = 12});
  Block& last =
      add<Block>("last", 8, 2, nn::TransformerOptions{.feedforward = 12, .activation = gelu, .norm_first = true});
  nn::MultiheadAttention& cross = add<nn::MultiheadAttention>("cross", 8, 4, 0, nn::Bias::kNo);
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", Shape{5, 8});

  Model() {
    pictures.append<nn::Conv2d>(3, 4, Size2(3, 2));
    pictures.append(relu);
    pictures.append<nn::ConvTranspose2d>(4, 8, Size2(2, 3), Conv2dOptions{.stride = 2, .groups = 2});
    pictures.append<nn::GroupNorm>(2, 8);
  }

  Tensor operator()(const StateDict& file) const {
    const Tensor pixels = reshape(pictures(file.at("test/images")), {2, -1, 8});
    Tensor x = words(file.at("test/words"));
    for (const Block& block : blocks) x = block(x, {file.at("test/hidden"), file.at("test/padding")});
    x = last(x, {.causal = true});
    return norm(cross(x, pixels, pixels) + x);
  }
};

void expect_pytorchs_values(float tolerance) {
  const StateDict file = golden("layers");
  Model model;
  EXPECT_TRUE(model.load_state_dict(file, /*strict=*/false).empty());
  model.set_training(false);
  const Tensor result = model(file);
  EXPECT_LT(relative_distance(result, file.at("test/result")), tolerance);
  sum(result * result).backward();
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.role == Role::kRandomState) continue;
    EXPECT_LT(relative_distance(parameter.as_stored(parameter.value.grad()), file.at("test/" + parameter.name)),
              tolerance)
        << parameter.name;
  }
}

TEST(Layers, MatchPyTorch) {
  for (const Device& device : {Device("cpu"), test::test_device()}) {
    const DeviceScope on(device);
    expect_pytorchs_values(2e-5F);
  }
}

TEST(Layers, GivePyTorchBackItsOwnTensors) {
  StateDict file = golden("layers");
  std::erase_if(file, [](const auto& entry) { return entry.first.starts_with("test/"); });
  Model model;
  model.load_state_dict(file);
  const StateDict state = model.state_dict();
  ASSERT_EQ(state.size(), file.size());
  for (const auto& [name, tensor] : file) EXPECT_EQ(distance(state.at(name), tensor), 0) << name;
}

TEST(Layers, StartAsPyTorchsDo) {
  const nn::Embedding table(1000, 64, -1);
  EXPECT_NEAR(mean(table.weight()).item(), 0, 0.02);
  EXPECT_NEAR(var(table.weight(), {0, 1}).item(), 1, 0.02);
  EXPECT_EQ(max(abs(select(table.weight(), 0, 999))).item(), 0);
  const StateDict attention = nn::MultiheadAttention(96, 4).state_dict();
  EXPECT_NEAR(max(attention.at("in_proj_weight")).item(), std::sqrt(6.0 / (96 + 3 * 96)), 1e-3);
  EXPECT_EQ(max(abs(attention.at("out_proj.bias"))).item(), 0);
}

TEST(Layers, NameThemselvesInErrors) {
  const DeviceScope on("cpu");
  const Model model;
  EXPECT_ERROR(InvalidArgument, model.words(arange(7)), "embedding: ", "index 6", "below 6", "(in words)");
  EXPECT_ERROR(InvalidArgument, model.pictures(zeros({1, 4, 4, 2})), "conv2d: ", "(in pictures.0)");
  EXPECT_ERROR(InvalidArgument, model.cross(zeros({5, 8})), "[5, 8]", "[N, tokens, 8]");
  EXPECT_ERROR(InvalidArgument, nn::MultiheadAttention(8, 3), "3 heads", "width 8");
}

TEST(Module, FreezesAPathAndWhatLiesUnderIt) {
  Model model;
  EXPECT_ERROR(InvalidArgument, model.freeze("block"), "freeze: ", "\"block\"");
  EXPECT_ERROR(InvalidArgument, model.freeze("blocks.1.typo"), "freeze: ", "blocks.1.typo");
  EXPECT_EQ(model.freeze("pictures.3"), 2);
  EXPECT_EQ(model.freeze("norm.bias"), 1);
  model.freeze("blocks.1");
  model.set_training(true);
  EXPECT_THAT((std::array{model.blocks[0].training(), model.blocks[1].training(), model.norm.training()}),
              ElementsAre(true, false, true));
  for (const Parameter& each : model.parameters()) {
    const bool frozen =
        each.name.starts_with("pictures.3.") || each.name.starts_with("blocks.1.") || each.name == "norm.bias";
    EXPECT_EQ(each.value.requires_grad(), !frozen && each.role != Role::kRandomState) << each.name;
  }
}

TEST(MixedPrecisionScope, RoundsProductsAndKeepsTheRest) {
  const nn::Linear layer(8, 8);
  const Tensor x = ones({3, 8});
  {
    const MixedPrecisionScope mixed(DType::kBFloat16);
    const Tensor y = layer(x);
    EXPECT_THAT((std::array{y.dtype(), softmax(y).dtype(), relu(x).dtype(), (x + y).dtype(), mse_loss(y, x).dtype()}),
                ElementsAre(DType::kBFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat32, DType::kFloat32));
    const MixedPrecisionScope exact(DType::kFloat32);
    EXPECT_EQ(layer(x).dtype(), DType::kFloat32);
  }
  EXPECT_EQ(layer(x).dtype(), DType::kFloat32);
  const MixedPrecisionScope fastest;
  EXPECT_EQ(layer(x).dtype(), x.device().fast_dtype());
}

TEST(MixedPrecisionScope, StaysNearFloat32) {
  const MixedPrecisionScope mixed(DType::kFloat16);
  expect_pytorchs_values(0.02F);
}

TEST(Dropout, DropsIndependentlyAndOnlyInTraining) {
  constexpr int64_t kCount = 1 << 18;
  nn::Dropout layer(0.25F);
  const Tensor x = ones({kCount});
  const Tensor first = layer(x) == 0;
  // Five standard deviations.
  EXPECT_NEAR(mean(first).item(), 0.25, 0.0043);
  EXPECT_NEAR(mean(layer(x)).item(), 1, 0.006);
  EXPECT_NEAR(mean(logical_and(first, layer(x) == 0)).item(), 0.0625, 0.0024);
  EXPECT_NEAR(mean(logical_and(first, nn::Dropout(0.25F)(x) == 0)).item(), 0.0625, 0.0024);
  for (const int64_t lag : {1, 2, 8, 256, 1 << 16}) {
    EXPECT_NEAR(mean(logical_and(slice(first, 0, 0, kCount - lag), slice(first, 0, lag, kCount))).item(), 0.0625,
                0.0033)
        << lag;
  }
  layer.set_training(false);
  EXPECT_EQ(min(layer(x)).item(), 1);
}

TEST(Dropout, ResumesFromItsState) {
  const nn::Dropout layer;
  const nn::Dropout other;
  const Tensor x = ones({100});
  layer(x);
  other.parameters().at(0).value.copy_from(layer.parameters().at(0).value);
  EXPECT_EQ(other(x).to_vector(), layer(x).to_vector());
  EXPECT_TRUE(layer.state_dict().empty());
}

TEST(ResNet18, GivesPyTorchsLogits) {
  const char* weights = std::getenv("BERTH_TEST_RESNET18");
  if (weights == nullptr) GTEST_SKIP() << "BERTH_TEST_RESNET18 does not name the weights of timm/resnet18.a1_in1k";
  example::ResNet18 model;
  model.load_state_dict(load_safetensors(weights).tensors);
  model.set_training(false);
  const Shape shape = {2, 224, 224, 3};
  std::vector<float> pixels(shape.numel());
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = static_cast<float>(i * 37 % 1021) / 256 - 2;
  const float error = distance(model(constant(pixels, shape)), golden("resnet18_logits").at("logits"));
  RecordProperty("error", testing::PrintToString(error));
  EXPECT_LT(error, 1e-4);
}

}  // namespace
}  // namespace berth

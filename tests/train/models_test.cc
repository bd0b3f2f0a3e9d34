// The examples' models and the sequence layers. bench/peers/compare_gradients.py writes what Models.* compare with.
#include <gmock/gmock.h>

#include <cstdlib>
#include <iostream>

#include "examples/gan.h"
#include "examples/lstm.h"
#include "examples/towers.h"
#include "examples/transformer.h"
#include "examples/unet.h"
#include "tests/support/errors.h"
#include "tests/support/test_device.h"
#include "tests/train/golden.h"

namespace berth::test {
namespace {

// Runs on the CPU and on a test device. `make` takes the width, and `loss_of` the model and the case's inputs.
template <class Make, class Loss>
void expect_pytorchs_gradients(const std::string& name, const Make& make, const Loss& loss_of) {
  const char* other_file = std::getenv("BERTH_TEST_MODELS");
  for (const Device& device : {Device("cpu"), test_device()}) {
    const DeviceScope on(device);
    const StateDict all = other_file != nullptr ? load_safetensors(other_file).tensors : golden("models");
    const StateDict file = under(all, name + "/");
    auto model = make(static_cast<int64_t>(all.at("width").item()));
    model.load_state_dict(under(file, "weights/"));
    StateDict actual;
    for (const auto& [key, gradient] : under(file, "gradient/")) {
      if (file.contains(key)) file.at(key).set_requires_grad();
    }
    actual["loss"] = loss_of(model, file);
    actual["loss"].backward();
    for (const auto& [key, input] : file) {
      if (input.requires_grad()) actual["gradient/" + key] = input.grad();
    }
    for (const Parameter& each : model.parameters()) {
      if (each.role == Role::kStatistic) actual["moved/" + each.name] = each.value;
      if (each.value.requires_grad()) actual["gradient/" + each.name] = each.as_stored(each.value.grad());
    }
    EXPECT_EQ(actual.size(), 1 + under(file, "gradient/").size() + under(file, "moved/").size());
    float worst = 0;
    for (const auto& [key, tensor] : actual) {
      const float error = relative_distance(tensor.detach(), file.at(key));
      EXPECT_LT(error, 1e-5F) << key << " on " << device.name();
      worst = std::max(worst, error);
    }
    if (other_file != nullptr) std::cout << name << " on " << device.name() << ": " << worst << '\n';
  }
}

TEST(Models, UNet) {
  expect_pytorchs_gradients(
      "unet", [](int64_t width) { return example::UNet(3, 3, width / 2, 2); },
      [](const auto& model, const StateDict& x) { return cross_entropy(model(x.at("images")), x.at("classes")); });
}

TEST(Models, Gan) {
  expect_pytorchs_gradients(
      "gan", [](int64_t width) { return example::Gan(width); },
      [](const example::Gan& gan, const StateDict& x) {
        const Tensor fake = gan.generator(x.at("noise"));
        const Tensor first = gan.discriminator_loss(x.at("real"), fake);
        return first + gan.generator_loss(fake);
      });
}

TEST(Models, Lstm) {
  expect_pytorchs_gradients(
      "lstm", [](int64_t width) { return example::LstmModel(width); },
      [](const example::LstmModel& model, const StateDict& x) {
        const Tensor& text = x.at("text");
        nn::RecurrentState state;
        const Tensor first = model(slice(text, 1, 0, 5), state);
        return cross_entropy(concat({first, model(slice(text, 1, 5, 12), state)}, 1), slice(text, 1, 1, 13));
      });
}

TEST(Models, Gpt) {
  expect_pytorchs_gradients(
      "gpt", [](int64_t width) { return example::Transformer(12, 2 * width, 2, 2, 0); },
      [](const example::Transformer& model, const StateDict& x) {
        return cross_entropy(model(slice(x.at("text"), 1, 0, 12)), slice(x.at("text"), 1, 1, 13));
      });
}

TEST(Models, GptThroughItsCache) {
  expect_pytorchs_gradients(
      "gpt", [](int64_t width) { return example::Transformer(12, 2 * width, 2, 2, 0); },
      [](const example::Transformer& model, const StateDict& x) {
        example::Transformer::Cache cache;
        std::vector<Tensor> logits;
        for (const auto& [begin, end] : {std::pair{0, 7}, {7, 8}, {8, 12}}) {
          logits.push_back(model(slice(x.at("text"), 1, begin, end), cache));
        }
        return cross_entropy(concat(logits, 1), slice(x.at("text"), 1, 1, 13));
      });
}

TEST(Models, Towers) {
  expect_pytorchs_gradients(
      "towers", [](int64_t width) { return example::QuadrantModel(width); },
      [](const example::QuadrantModel& model, const StateDict& x) {
        return example::towers_loss(model, {test_device(0), test_device(1)}, x.at("points"), x.at("classes"));
      });
}

struct SequenceLayers : Module {
  explicit SequenceLayers(int64_t width) : width(width) {}

  Tensor loss(const StateDict& file) const {
    const Tensor x = norm(tanh(conv(file.at("x"))));
    const auto [middle, first] = gru(x, {file.at("hidden")}, file.at("lengths"));
    const auto [y, second] = lstm(middle, {slice(first.hidden, 0, 2, 4), file.at("cell")}, file.at("lengths"));
    return sum(rms(y) * x) + sum(first.hidden * first.hidden) + sum(exp(second.hidden)) +
           sum(second.cell * second.cell);
  }

  int64_t width;
  nn::Conv1d& conv = add<nn::Conv1d>("conv", 4, 2 * width, 3, nn::Conv1dOptions{2, 2, 2, 2});
  nn::InstanceNorm& norm = add<nn::InstanceNorm>("norm", 2 * width, nn::InstanceNorm::Options{.affine = true});
  nn::RmsNorm& rms = add<nn::RmsNorm>("rms", 2 * width, 0.01F);
  nn::Gru& gru = add<nn::Gru>("gru", 2 * width, width, nn::RecurrentOptions{.layers = 2, .bidirectional = true});
  nn::Lstm& lstm =
      add<nn::Lstm>("lstm", 2 * width, width, nn::RecurrentOptions{.bidirectional = true, .bias = nn::Bias::kNo});
};

TEST(Models, SequenceLayers) {
  expect_pytorchs_gradients(
      "sequences", [](int64_t width) { return SequenceLayers(width); }, std::mem_fn(&SequenceLayers::loss));
}

TEST(Recurrent, GivesTheSameWithoutGradientsAndInMixedPrecision) {
  const DeviceScope on(test_device());
  const auto check = [](const nn::Recurrent& layer) {
    Random random(0);
    const Tensor x = uniform({3, 7, 5}, -1, 1, random);
    const nn::RecurrentResult exact = layer(x);
    {
      const NoGradScope no_grad;
      EXPECT_EQ(layer(x).outputs.to_vector(), exact.outputs.to_vector());
      EXPECT_EQ(layer(x).state.hidden.to_vector(), exact.state.hidden.to_vector());
    }
    const MixedPrecisionScope mixed;
    const nn::RecurrentResult rounded = layer(x, {zeros({4, 3, 18})});
    EXPECT_EQ(rounded.outputs.dtype(), DType::kBFloat16);
    EXPECT_LT(relative_distance(rounded.outputs, exact.outputs), 0.03F);
  };
  check(nn::Lstm(5, 18, {.layers = 2, .bidirectional = true}));
  check(nn::Gru(5, 18, {.layers = 2, .bidirectional = true}));
}

TEST(Recurrent, PaddingReachesNeitherTheOutputsNorTheGradients) {
  const DeviceScope on("cpu");
  const nn::Lstm lstm(1, 3, {.bidirectional = true});
  const Tensor padded = lstm(constant({1, 2, NAN}, {1, 3, 1}), {}, full({1}, 2, DType::kInt32)).outputs;
  EXPECT_LT(distance(padded, pad(lstm(constant({1, 2}, {1, 2, 1})).outputs, 1, 0, 1)), 1e-6F);
  sum(padded).backward();
  for (const Parameter& parameter : lstm.parameters()) EXPECT_LT(max(abs(parameter.value.grad())).item(), 10);
}

TEST(Recurrent, DropsBetweenLayersOnlyInTraining) {
  const DeviceScope on("cpu");
  nn::Gru gru(2, 16, {.layers = 2, .dropout = 0.5F});
  const auto run = [&] { return gru(ones({1, 4, 2})).outputs.to_vector(); };
  EXPECT_NE(run(), run());
  EXPECT_THAT(run(), ::testing::Each(::testing::Ne(0)));
  gru.set_training(false);
  EXPECT_EQ(run(), run());
}

TEST(Recurrent, ACapturedStepIsReplayed) {
  const DeviceScope on(test_device());
  const nn::Lstm lstm(2, 3);
  const optim::Sgd optimizer(lstm.parameters(), {});
  auto step = capture([&](const Tensor& x) {
    optimizer.zero_grad();
    sum(lstm(x).outputs).backward();
    optimizer.step();
  });
  const Tensor x = ones({2, 4, 2});
  for (int i = 0; i < 6; ++i) step(x);
  EXPECT_GT(step.stats().graph_replays, 0) << step.stats().obstacle;
}

TEST(Recurrent, RefusesWhatDoesNotFit) {
  const DeviceScope on("cpu");
  const nn::Gru gru(2, 3, {.layers = 2});
  const Tensor x = ones({5, 4, 2});
  EXPECT_ERROR(InvalidArgument, gru(ones({4, 2})), "Gru: ", "[4, 2]", "[N, steps, 2]");
  EXPECT_ERROR(InvalidArgument, gru(x, {zeros({5, 3})}), "Gru: ", "[5, 3]", "[2, 5, 3]");
  EXPECT_ERROR(InvalidArgument, gru(x, {{}, zeros({2, 5, 3})}), "gru: ", "cell");
  EXPECT_ERROR(InvalidArgument, gru(x, {}, ones({5})), "Gru: ", "integer");
  EXPECT_ERROR(InvalidArgument, gru(x, {}, full({5}, 7, DType::kInt32)).outputs.to_vector(), "gru", "length is 7");
  EXPECT_ERROR(InvalidArgument, nn::Lstm(2, 3, {.layers = 0}), "Lstm: ", "0 layers");
  EXPECT_ERROR(InvalidArgument, nn::Conv1d(3, 4, 2)(x), "Conv1d: ", "[N, length, 3]");
  EXPECT_ERROR(InvalidArgument, nn::InstanceNorm(4)(x), "InstanceNorm: ", "[5, 4, 2]");
}

TEST(Init, GivesPyTorchsDeviations) {
  const DeviceScope on("cpu");
  seed_weights(0);
  const nn::Conv2d conv(20, 80, 3);  // 180 inputs for each output, and 720 outputs for each input.
  const Tensor& w = conv.weight();
  const auto expect_spread = [&](double variance, double peak_in_deviations) {
    EXPECT_NEAR(mean(w * w).item() / variance, 1, 0.04);
    EXPECT_NEAR(max(abs(w)).item() / std::sqrt(variance) / peak_in_deviations, 1, 0.25);
  };
  nn::init::kaiming_normal(w);
  expect_spread(2.0 / 180, 4.2);
  nn::init::kaiming_uniform(w, nn::init::Fan::kOut);
  expect_spread(2.0 / 720, std::sqrt(3));
  nn::init::xavier_normal(w, 3);
  expect_spread(18.0 / 900, 4.2);
  nn::init::xavier_uniform(w);
  expect_spread(2.0 / 900, std::sqrt(3));
  nn::init::trunc_normal(w);
  expect_spread(0.7737, 2.27);
  EXPECT_LE(max(abs(w)).item(), 2);
  nn::init::constant(slice(conv.bias(), 0, 1, 3), 7);
  EXPECT_EQ(sum(conv.bias() == 7).item(), 2);
  sum(conv(ones({1, 3, 3, 20}))).backward();
  EXPECT_EQ(mean(w.grad()).item(), 1);
  EXPECT_ERROR(InvalidArgument, nn::init::kaiming_normal(conv.bias()), "kaiming_normal: ", "[80]");
  EXPECT_ERROR(InvalidArgument, nn::init::trunc_normal(w, 9), "trunc_normal: ", "1%");
}

TEST(Init, OrthogonalIsSoEitherWayRound) {
  const DeviceScope on(test_device());
  const Tensor identity = cast(unsqueeze(arange(5), 1) == arange(5), DType::kFloat32);
  const Tensor wide = zeros({5, 2, 6});
  const Tensor tall = zeros({9, 5});
  nn::init::orthogonal(wide, 2);
  nn::init::orthogonal(tall);
  EXPECT_LT(distance(linear(flatten(wide, 1), flatten(wide, 1)), 4 * identity), 1e-5F);
  EXPECT_LT(distance(matmul(transpose(tall, 0, 1), tall), identity), 1e-5F);
}

}  // namespace
}  // namespace berth::test

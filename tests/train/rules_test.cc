// Update rules, parameter groups and schedules. golden/make_optimizers.py writes what these compare with.
#include <gmock/gmock.h>

#include "tests/support/errors.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/test_device.h"
#include "tests/train/golden.h"

namespace berth::test {
namespace {

using Parameters = std::vector<Parameter>;

struct Network : nn::Sequential {
  Network() {
    for (const auto& [in, out] : {std::pair{6, 20}, {20, 9}, {9, 12}}) {
      append<nn::Linear>(in, out);
      append([is_last = out == 12](const Tensor& y) { return is_last ? y : tanh(y); });
    }
    load_state_dict(under(file, "first/"));
  }

  void learn(const optim::Optimizer& optimizer, int steps = 4, float factor = 1) const {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      (mse_loss((*this)(x), file.at("y")) * factor).backward(optimizer.loss_scale());
      optimizer.step();
    }
  }

  // The tolerance is a part of how far each tensor has moved.
  void expect_like(const StateDict& expected, float tolerance) const {
    const auto norm = [](const Tensor& v) { return sqrt(sum(v * v)).item(); };
    for (const auto& [name, value] : state_dict()) {
      EXPECT_LE(norm(value - expected.at(name)), tolerance * norm(file.at("first/" + name) - expected.at(name)))
          << name;
    }
  }

  StateDict file = golden("optimizers");
  Tensor x = file.at("x");
};

template <class Optimizer, class Options>
void expect_pytorchs_steps(const std::string& name, const Options& options) {
  for (const Device& device : {Device("cpu"), test_device(1)}) {
    SCOPED_TRACE(name + " on " + device.name());
    const DeviceScope on(device);
    const Network network;
    network.learn(Optimizer(network.parameters(), options));
    const bool is_rounded = std::is_same_v<Optimizer, optim::Muon> && device.fast_dtype() == DType::kBFloat16;
    network.expect_like(under(network.file, name + "/"), is_rounded ? 0.05F : 1e-4F);
  }
}

TEST(Rules, RmsPropIsPyTorchs) {
  expect_pytorchs_steps<optim::RmsProp>("rmsprop", optim::RmsPropOptions{.lr = 0.002});
  expect_pytorchs_steps<optim::RmsProp>("centered", optim::RmsPropOptions{0.002, 0.9, 1e-3, 0.1, 0.8, true});
}

TEST(Rules, MuonIsPyTorchsWithAdamWForTheRest) {
  optim::MuonOptions options{.lr = 0.02, .weight_decay = 0.5, .adamw = {"4"}};
  expect_pytorchs_steps<optim::Muon>("muon", options);
  options.scale = optim::MuonOptions::Scale::kOriginal;
  expect_pytorchs_steps<optim::Muon>("original_muon", options);
  EXPECT_ERROR(InvalidArgument, optim::Muon(Network().parameters(), {.adamw = {"head"}}), "adamw", "head");
}

const std::vector<optim::ParameterGroup> kGroups = {
    {.paths = {"4"}, .lr_factor = 3, .weight_decay = 2, .decays_biases_and_norms = true},
    {.paths = {""}, .lr_factor = 0.1},
    {.paths = {"2.weight", "2.bias"}}};

TEST(Rules, GroupsArePyTorchs) {
  expect_pytorchs_steps<optim::AdamW>("groups",
                                      optim::AdamWOptions{.lr = 0.01, .weight_decay = 0.5, .groups = kGroups});
  const Network network;
  const Parameters all = network.parameters();
  EXPECT_ERROR(InvalidArgument, optim::Sgd(all, {.groups = {{{"2.w"}}}}), "a group", "2.w");
  EXPECT_ERROR(InvalidArgument, optim::Sgd(all, {.groups = {{{"2"}}, {{"0", "2"}}}}), "two groups", "\"2\"");
  EXPECT_ERROR(InvalidArgument, optim::Sgd(all, {.groups = {{{"2"}, -1}}}), "lr_factor is -1");
  EXPECT_ERROR(InvalidArgument, optim::Sgd(all, {}).set_lr_factor(0, 1), "group 0", "has 0");
}

// AdamW again, as a user would write it.
class OwnAdamW : public optim::Optimizer {
 public:
  OwnAdamW(const Parameters& parameters, const optim::StepOptions& step)
      : Optimizer(parameters, {0.01, 0.9, 0.5, {"mean", "square"}, step, kGroups}, [](optim::ParameterUpdate& p) {
          p.state[0] = p.momentum * p.state[0] + (1 - p.momentum) * p.gradient;
          p.state[1].copy_from(0.999 * p.state[1] + 0.001 * p.gradient * p.gradient);
          const Tensor mean = p.state[0] / (1 - exp(p.step * log(p.momentum)));
          const Tensor square = p.state[1] / (1 - exp(p.step * std::log(0.999)));
          p.value = p.value - p.lr * (p.weight_decay * p.value + mean / (sqrt(square) + 1e-8));
        }) {}
};

TEST(Rules, AnOwnRuleGetsGroupsScalingAndSkipping) {
  expect_pytorchs_steps<OwnAdamW>("groups", optim::StepOptions());

  const DeviceScope on(test_device());
  const optim::StepOptions step{.max_gradient_norm = 0.1, .ema_decay = 0.5, .loss_scaling = true};
  const Network own;
  const Network built_in;
  const optim::Optimizer sliced = OwnAdamW(own.parameters(), step);
  const optim::AdamW adamw(built_in.parameters(), {.lr = 0.01, .weight_decay = 0.5, .step = step, .groups = kGroups});
  for (const float factor : {1.0F, NAN, 1.0F}) {
    own.learn(sliced, 2, factor);
    built_in.learn(adamw, 2, factor);
  }
  EXPECT_EQ(sliced.state().skipped_steps, 2);
  own.expect_like(built_in.state_dict(), 1e-4F);
  sliced.swap_average();
  adamw.swap_average();
  own.expect_like(built_in.state_dict(), 1e-4F);
}

TEST(Rules, AnOwnRuleMayExchangeItsTensorsOrFail) {
  const DeviceScope on("cpu");
  const Tensor w = constant({1, 2}, {2}).set_requires_grad();
  const Tensor unreached = constant({3}, {1}).set_requires_grad();
  bool fails = false;
  const optim::Optimizer optimizer({{"w", Role::kWeight, w}, {"unreached", Role::kWeight, unreached}},
                                   {.state = {"other"}}, [&](optim::ParameterUpdate& p) {
                                     std::swap(p.value, p.state[0]);
                                     if (fails && p.parameter.name == "unreached") p.value = zeros({5});
                                   });
  sum(w).backward();
  optimizer.step();
  fails = true;
  EXPECT_ERROR(InvalidArgument, optimizer.step(), "unreached", "[5]", "[1]");
  EXPECT_THAT(w.to_vector(), ::testing::ElementsAre(0, 0));
  EXPECT_THAT(optimizer.state_dict().at("state/other/w").to_vector(), ::testing::ElementsAre(1, 2));
  EXPECT_EQ(unreached.item(), 3);
}

TEST(Rules, EachIsCapturedAndResumedExactly) {
  const DeviceScope on(test_device());
  const ScratchFolder folder;
  const std::function<optim::Optimizer(const Parameters&)> makers[] = {
      [](const Parameters& all) { return OwnAdamW(all, {}); },
      [](const Parameters& all) { return optim::RmsProp(all, {.momentum = 0.5, .centered = true, .groups = kGroups}); },
      [](const Parameters& all) { return optim::Muon(all, {.groups = kGroups}); }};
  for (const auto& make : makers) {
    const auto rate = [](int step) { return 0.01 * optim::warm_up(0.5, step / 8.0, 0.1); };
    const Network plain;
    optim::Optimizer first = make(plain.parameters());
    first.set_lr_factor(1, 0.5);
    plain.learn(first, 2);
    save_checkpoint(folder.path() / "last", plain, {first});

    Network resumed;
    optim::Optimizer second = make(resumed.parameters());
    load_checkpoint(folder.path() / "last", resumed, {second});
    auto captured = capture([&] { resumed.learn(second, 1); });
    for (int step = 0; step < 8; ++step) {
      first.set_lr(rate(step));
      second.set_lr(rate(step));
      plain.learn(first, 1);
      captured();
    }
    EXPECT_GT(captured.stats().graph_replays, 0) << captured.stats().obstacle;
    resumed.expect_like(plain.state_dict(), 0);
    EXPECT_EQ(second.state_dict().at("lr_factor/0.bias").item(), 0.5F);
  }
}

TEST(Rules, AnAddressFromBeforeTheOptimizerStaysValid) {
  const DeviceScope on("cpu");
  const auto run = [](bool takes_addresses) {
    seed_weights(0);
    nn::Sequential model;
    const Tensor weight = model.append<nn::Linear>(2, 2).weight();
    model.append<nn::BatchNorm>(2);
    const Tensor running_mean = model.state_dict().at("1.running_mean");
    const std::span<float> weights = takes_addresses ? elements<float>(weight) : std::span<float>();
    const auto means = takes_addresses ? elements<const float>(running_mean) : std::span<const float>();
    const optim::Sgd earlier(model.parameters(), {});
    const optim::Sgd optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9, .step = {.ema_decay = 0.5}});
    EXPECT_ERROR(InvalidArgument, earlier.step(), "0.weight", "another optimizer");
    for (const float factor : {1.0F, NAN, 2.0F}) {
      optimizer.zero_grad();
      sum(exp(model(constant({1, 2, 3, 5, 8, 4}, {3, 2})) * factor)).backward();
      optimizer.step();
      if (factor != 1) continue;
      takes_addresses ? void(weights[0] = 0.25F) : slice(flatten(weight.detach()), 0, 0, 1).fill(0.25);
    }
    model(ones({2, 2}));
    optimizer.discard();
    optimizer.swap_average();
    if (!takes_addresses) return std::pair(weight.to_vector(), running_mean.to_vector());
    return std::pair(std::vector(weights.begin(), weights.end()), std::vector(means.begin(), means.end()));
  };
  EXPECT_EQ(run(true), run(false));

  const nn::Linear layer(2, 2);
  sum(layer(ones({2}))).backward();
  elements<const float>(layer.bias().grad());
  EXPECT_ERROR(InvalidArgument, optim::Sgd(layer.parameters(), {}), "gradient of bias", "address");
  EXPECT_ERROR(InvalidArgument, layer.bias().grad().relocate(zeros({2})), "relocate: ", "address");
}

TEST(Schedules, OneCycleAndPlateauArePyTorchs) {
  const DeviceScope on("cpu");
  const Network network;
  const std::vector<float> cycle = network.file.at("one_cycle").to_vector();
  for (int step = 0; step <= 20; ++step) {
    EXPECT_FLOAT_EQ(optim::one_cycle(2, step / 20.0), cycle[2 * step]) << step;
    EXPECT_FLOAT_EQ(optim::one_cycle_momentum(step / 20.0), cycle[2 * step + 1]) << step;
  }

  optim::Sgd optimizer(network.parameters(), {.lr = 1});
  std::string saved = optim::Plateau().state();
  std::vector<float> rates;
  for (const float score : network.file.at("scores").to_vector()) {
    optim::Plateau plateau({.factor = 0.5, .patience = 1, .cooldown = 2, .min_lr = 0.1});
    plateau.load_state(saved);
    plateau.step(optimizer, score);
    saved = plateau.state();
    rates.push_back(static_cast<float>(optimizer.lr(Role::kBias)));
    EXPECT_FLOAT_EQ(plateau.reduced(1), rates.back());
  }
  EXPECT_EQ(rates, network.file.at("plateau").to_vector());
  EXPECT_ERROR(InvalidArgument, optim::Plateau().load_state("{}"), "Plateau: ", "best");
}

TEST(Schedules, WarmUpAndStepsTurnWhereTheyAreTold) {
  EXPECT_DOUBLE_EQ(optim::warm_up(0.1, 0.025), 0.25);
  EXPECT_EQ(optim::warm_up(0.1, 0.5), 1);
  EXPECT_EQ(optim::warm_up(0, 0), 1);
  EXPECT_EQ(optim::step_decay(8, 0.5, {0.1 * 3, 0.6}, 0.29), 8);
  EXPECT_EQ(optim::step_decay(8, 0.5, {0.1 * 3, 0.6}, 0.3), 4);
  EXPECT_EQ(optim::step_decay(8, 0.5, {0.1 * 3, 0.6}, 1), 2);
  EXPECT_ERROR(InvalidArgument, optim::step_decay(8, 0.5, {30, 60}, 0), "milestone", "30");
}

}  // namespace
}  // namespace berth::test

// Random numbers on the device, and sorting at the sizes of real models.
#include <numeric>
#include <set>

#include "tests/core/capture/fixture.h"
#include "tests/support/scratch_folder.h"

namespace berth {
namespace {

// Pearson's statistic is under this for all but one seed in 10,000 or so.
void expect_frequencies(const std::vector<int32_t>& draws, const std::vector<double>& probabilities) {
  std::vector<double> counts(probabilities.size());
  for (const int32_t draw : draws) ++counts.at(draw);
  double statistic = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    const double expected = probabilities[i] * static_cast<double>(draws.size());
    if (expected == 0) {
      EXPECT_EQ(counts[i], 0) << "of " << i;
    } else {
      statistic += (counts[i] - expected) * (counts[i] - expected) / expected;
    }
  }
  const auto freedom = static_cast<double>(counts.size() - 1);
  EXPECT_LT(statistic, freedom + 4 * std::sqrt(2 * freedom) + 9);
}

using Sampling = test::OnEachDevice;
ON_EACH_DEVICE(Sampling);

TEST_P(Sampling, DrawsFollowTheirDistributions) {
  constexpr int64_t kCount = 20'001;
  const Tensor state = make_random_state(1);
  const Tensor even = rand({kCount}, state);
  expect_frequencies(cast(floor(even * 20), DType::kInt32).to_integers(), std::vector(20, 0.05));
  const Tensor pairs = floor(even[Slice(1)] * 4) * 4 + floor(even[Slice(0, -1)] * 4);
  expect_frequencies(cast(pairs[Slice({}, {}, 2)], DType::kInt32).to_integers(), std::vector(16, 1 / 16.0));
  const Tensor share_below = (erf(randn({kCount}, state) / std::sqrt(2.0)) + 1) / 2;
  expect_frequencies(cast(share_below * 50, DType::kInt32).to_integers(), std::vector(50, 0.02));
  expect_frequencies((randint(-3, 4, {kCount}, state) + 3).to_integers(), std::vector(7, 1 / 7.0));
  const Tensor wide = randint(INT64_MIN, int64_t{1} << 62, {kCount}, state, DType::kInt64);
  expect_frequencies((wide >= 0).to_integers(), {2 / 3.0, 1 / 3.0});
  expect_frequencies(cast(bernoulli(full({kCount}, 0.25), state), DType::kInt32).to_integers(), {0.75, 0.25});

  const Tensor shuffled = randperm(300, state);
  EXPECT_EQ(sort(shuffled).values.to_integers(), arange(300).to_integers());
  EXPECT_LT(sum(shuffled == arange(300)).item(), 8);
}

TEST_P(Sampling, MultinomialFollowsTheWeights) {
  constexpr int64_t kCount = 5000;
  const Tensor state = make_random_state(2);
  const Tensor weights = constant({0, 1, 0, 6, 3, 0}, {6});
  expect_frequencies(multinomial(weights, kCount, state, true).to_integers(), {0, 0.1, 0, 0.6, 0.3, 0});
  const Tensor two = multinomial(broadcast_to(weights, {kCount, 6}), 2, state);
  EXPECT_EQ(any(two[{Slice(), 0}] == two[{Slice(), 1}]).item(), 0);
  expect_frequencies(two[{Slice(), 0}].to_integers(), {0, 0.1, 0, 0.6, 0.3, 0});
  expect_frequencies(two[{Slice(), 1}].to_integers(),
                     {0, 0.6 / 4 + 0.3 / 7, 0, 0.1 * 6 / 9 + 0.3 * 6 / 7, 0.1 / 3 + 0.6 * 3 / 4, 0});

  EXPECT_ERROR(InvalidArgument, multinomial(weights, 7, state), "multinomial", "7 of 6");
  EXPECT_ERROR(InvalidArgument, multinomial(weights, 4, state).to_integers(), "multinomial", "too few");
  for (const float bad : {-1.0F, NAN, INFINITY}) {
    for (const bool replacement : {false, true}) {
      EXPECT_ERROR(InvalidArgument, multinomial(constant({1, bad, 1}, {3}), 2, state, replacement).to_integers(),
                   "multinomial", "negative");
    }
  }
  EXPECT_ERROR(InvalidArgument, multinomial(zeros({3}), 2, state, true).to_integers(), "multinomial", "too few");
}

TEST_P(Sampling, AVocabularyIsSortedAndSampled) {
  constexpr int64_t kWords = 50'257;
  const Tensor state = make_random_state(3);
  const Tensor logits = randn({1, kWords}, state);
  const std::vector<float> values = logits.to_vector();
  std::vector<int32_t> order(kWords);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return values[a] > values[b]; });
  EXPECT_EQ(argsort(logits, -1, true).to_integers(), order);

  const auto [best, words] = topk(logits, 40);
  order.resize(40);
  EXPECT_EQ(words.to_integers(), order);
  const Tensor probabilities = softmax(masked_fill(logits, logits < best[{0, -1}], -INFINITY));
  EXPECT_THAT(multinomial(probabilities, 40, state).to_integers(), testing::UnorderedElementsAreArray(order));
  EXPECT_THAT(multinomial(probabilities, 200, state, true).to_integers(), testing::Each(testing::AnyOfArray(order)));
}

// It keeps a state, and calls every kind of kernel that indexes, sorts or draws.
struct Sampler : Module {
  Tensor state = add_parameter("random_state", Role::kRandomState, make_random_state(4)).value;
  Tensor table = add_parameter("table", Role::kWeight, reshape(linspace(-1, 1, 280), {7, 40})).value;

  Tensor operator()() const {
    const Tensor logits = table[randint(-7, 7, {20}, state)] + randn({20, 40}, state);
    const auto [values, indices] = topk(cumsum(flip(tril(sin(logits), 9), 1), 1), 18);
    const Tensor chosen = gather(indices, 1, multinomial(softmax(values), 1, state));
    Tensor y = scatter_add(logits, 1, indices, values) * one_hot(squeeze(chosen, 1), 40);
    y[0] += roll(y[1], 1, 0);
    y += sum(grid_sample(reshape(logits, {1, 20, 10, 4}), rand({1, 3, 3, 2}, state)));
    return logsumexp(y, {0, 1});
  }
};

TEST_P(Sampling, ReplaysAndResumedRunsDrawWhatEagerOnesDo) {
  const auto step_of = [](const Sampler& model, const optim::Optimizer& optimizer) {
    return [&] {
      optimizer.zero_grad();
      Tensor loss = model();
      loss.backward();
      optimizer.step();
      return loss;
    };
  };
  const auto losses = [](auto& step, int count) {
    std::vector<float> all(count);
    for (float& loss : all) loss = step().item();
    return all;
  };
  Sampler eager;
  optim::Sgd eager_optimizer(eager.parameters(), {});
  auto eager_step = step_of(eager, eager_optimizer);
  const std::vector<float> first = losses(eager_step, 12);
  EXPECT_EQ(std::set(first.begin(), first.end()).size(), first.size());

  Sampler captured;
  optim::Sgd optimizer(captured.parameters(), {});
  auto captured_step = capture(step_of(captured, optimizer));
  EXPECT_EQ(losses(captured_step, 12), first);
  test::expect_graph_replays(captured_step.stats(), 4);

  const test::ScratchFolder folder;
  save_checkpoint(folder.path() / "last.safetensors", captured, {optimizer});
  Sampler resumed;
  optim::Sgd resumed_optimizer(resumed.parameters(), {});
  load_checkpoint(folder.path() / "last.safetensors", resumed, {resumed_optimizer});
  auto resumed_step = step_of(resumed, resumed_optimizer);
  EXPECT_EQ(losses(resumed_step, 2), losses(eager_step, 2));
}

TEST_P(Sampling, EveryDeviceDrawsTheSameBits) {
  const auto draws = [] {
    const Tensor state = make_random_state(5);
    const std::vector<float> even = rand({83}, state).to_vector();
    return std::pair(even, randint(0, 1000, {83}, state).to_integers());
  };
  const auto here = draws();
  const DeviceScope on("cpu");
  EXPECT_EQ(draws(), here);
}

}  // namespace
}  // namespace berth

// MuSGD against its definition, in double precision.
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "berth/berth.h"
#include "tests/support/errors.h"
#include "tests/support/test_device.h"

namespace berth {
namespace {

using Values = std::vector<double>;

// a[m, k] times b[k, n], or times the transpose of b[n, k].
Values product(const Values& a, const Values& b, size_t m, bool transposes = false) {
  const size_t k = a.size() / m;
  const size_t n = b.size() / k;
  Values result(m * n);
  for (size_t i = 0; i < m * n; ++i) {
    for (size_t j = 0; j < k; ++j) result[i] += a[i / n * k + j] * (transposes ? b[i % n * k + j] : b[j * n + i % n]);
  }
  return result;
}

double norm(const Values& x) { return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0)); }

// In exact arithmetic a tall matrix needs no transposing.
Values orthogonalized(Values x, size_t rows) {
  const double length = norm(x) + 1e-7;
  for (double& value : x) value /= length;
  for (int step = 0; step < 5; ++step) {
    const Values gram = product(x, x, rows, true);
    const Values cubic = product(gram, x, rows);
    const Values quintic = product(gram, cubic, rows);
    for (size_t i = 0; i < x.size(); ++i) x[i] = 3.4445 * x[i] - 4.775 * cubic[i] + 2.0315 * quintic[i];
  }
  return x;
}

struct Reference {
  void step(const Values& gradient, const Parameter& parameter, double rate, double momentum, double decay) {
    const Shape shape = parameter.as_stored(parameter.value).shape();
    first.resize(values.size());
    second.resize(values.size());
    if (parameter.role == Role::kWeight && shape.rank() % 2 == 0) {
      Values direction(values.size());
      for (size_t i = 0; i < values.size(); ++i) {
        first[i] = momentum * first[i] + (1 - momentum) * gradient[i];
        direction[i] = momentum * first[i] + (1 - momentum) * gradient[i];
      }
      direction = orthogonalized(direction, shape[0]);
      const double scale = std::sqrt(std::max(1.0, static_cast<double>(shape[-2]) / static_cast<double>(shape[-1])));
      for (size_t i = 0; i < values.size(); ++i) values[i] -= 0.2 * rate * scale * direction[i];
    }
    for (size_t i = 0; i < values.size(); ++i) {
      const double decayed = gradient[i] + (parameter.role == Role::kWeight ? decay * values[i] : 0);
      second[i] = momentum * second[i] + decayed;
      values[i] -= rate * (decayed + momentum * second[i]);
    }
  }

  Values values;
  Values first;
  Values second;
};

struct Network : Module {
  Network() {
    add<nn::Conv2d>("wide", 5, 7, 3);
    add<nn::Conv2d>("depthwise", 20, 20, 3, Conv2dOptions{.groups = 20});
    add<nn::Linear>("tall", 6, 40);
    add<nn::Linear>("head.out", 80, 18);
    add_parameter("three_axes", Role::kWeight, ones({2, 3, 4}));
  }
};

Values doubles(const Tensor& x) {
  const std::vector<float> values = x.to_vector();
  return {values.begin(), values.end()};
}

TEST(MuSgd, FollowsItsDefinitionOnEveryDevice) {
  for (const Device& device : {Device("cpu"), test::test_device(0), test::test_device(1)}) {
    const DeviceScope on(device);
    const Network network;
    const std::vector<Parameter> parameters = network.parameters();
    const optim::MuSgd optimizer(parameters,
                                 {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.01, .groups = {{{"head"}, 3}}});
    std::vector<Reference> expected;
    expected.reserve(parameters.size());
    for (const Parameter& parameter : parameters) expected.push_back({doubles(parameter.value)});
    const std::vector<Reference> start = expected;
    Random random(1);
    for (int step = 0; step < 3; ++step) {
      for (size_t i = 0; i < parameters.size(); ++i) {
        // Small, so that the orthogonalised step outweighs SGD's.
        const Tensor gradient = normal(parameters[i].value.shape(), 0, 1e-3F, random);
        sum(parameters[i].value * gradient).backward();
        expected[i].step(doubles(gradient), parameters[i], parameters[i].name.starts_with("head.") ? 0.3 : 0.1, 0.9,
                         0.01);
      }
      optimizer.step();
      optimizer.zero_grad();
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      Values error = doubles(parameters[i].value);
      Values moved = start[i].values;
      for (size_t j = 0; j < error.size(); ++j) {
        error[j] -= expected[i].values[j];
        moved[j] -= expected[i].values[j];
      }
      const bool is_rounded = device.fast_dtype() == DType::kBFloat16 && parameters[i].value.rank() % 2 == 0;
      EXPECT_LT(norm(error), (is_rounded ? 0.05 : 1e-3) * norm(moved)) << parameters[i].name << " on " << device.name();
    }
  }
}

TEST(MuSgd, ASkippedStepAndAnUnreachedWeightChangeNothing) {
  const DeviceScope on("cpu");
  const Network network;
  const std::vector<Parameter> parameters = network.parameters();
  const optim::MuSgd optimizer(parameters, {});
  const Tensor reached = parameters[1].value;
  const Values before = doubles(reached);
  const Values unreached = doubles(parameters[3].value);
  sum(reached * INFINITY).backward();
  optimizer.step();
  optimizer.zero_grad();
  EXPECT_EQ(doubles(reached), before);
  EXPECT_EQ(norm(doubles(optimizer.state_dict().at("second_moment/wide.weight"))), 0);

  sum(reached * reached).backward();
  optimizer.step();
  EXPECT_LT(norm(doubles(reached)), norm(before));
  EXPECT_EQ(doubles(parameters[3].value), unreached);
  EXPECT_ERROR(InvalidArgument, optim::MuSgd(parameters, {.groups = {{{"tail"}, 2}}}), "a group", "tail");
}

}  // namespace
}  // namespace berth

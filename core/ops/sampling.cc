// Random numbers that are drawn on the device.
#include <cfloat>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/layout.h"
#include "berth/core/ops/reduction.h"
#include "core/op_trace.h"
#include "core/ops/scatter.h"
#include "kernels/faults.h"
#include "kernels/shared/elementwise/sequences.h"
#include "placement/registry.h"

namespace berth {
namespace {

using kernels::RandomValues;

Tensor key_for(const Op& op, const Tensor& random_state) {
  // An exported file would hold one draw as a constant.
  op.require(!is_tracing_ops(), "random numbers have no ONNX form; draw them outside the model, and pass them in");
  return draw_key(op, random_state);
}

// `weights` is undefined, or has that shape.
Tensor random_values(const Op& op, RandomValues::Kind kind, const Shape& shape, DType dtype, const Tensor& weights,
                     const Tensor& random_state) {
  const Tensor key = key_for(op, random_state);
  Tensor y = op.output(shape, dtype);
  runtime::launch(op.device(),
                  RandomValues{{1, y.numel(), 4}, kind, data<uint64_t>(key), buffer(as_packed(weights)), buffer(y)});
  return y;
}

Tensor random_integers(const Op& op, uint64_t low, uint64_t range, const Shape& shape, DType dtype,
                       const Tensor& random_state) {
  const Tensor key = key_for(op, random_state);
  Tensor y = op.output(shape, dtype);
  runtime::launch(op.device(), kernels::IntegerSequence{{1, y.numel(), 4}, buffer(y), low, range, data<uint64_t>(key)});
  return y;
}

constexpr std::string_view kBadWeights =
    "a row has a weight that is negative, infinite or NaN, or too few positive ones";

Tensor sample_with_replacement(const Op& op, const Tensor& weights, const Shape& shape, const Tensor& random_state) {
  const Tensor key = key_for(op, random_state);
  check_range(op, weights, 0, FLT_MAX, kBadWeights);
  const Tensor packed = as_packed(converted(weights.detach(), DType::kFloat32));
  const Tensor sums = cumsum(packed, -1);
  Tensor y = op.output(shape, DType::kInt32);
  runtime::launch(op.device(), kernels::SampleRunningSums{
                                   {y.numel()},
                                   buffer(packed),
                                   data(sums),
                                   cols(packed),
                                   shape[-1],
                                   data<uint64_t>(key),
                                   data<int32_t>(y),
                                   kernels::fault_reporter(placement::backend_for_queries(op.device()), kBadWeights)});
  return y;
}

}  // namespace

Tensor rand(const Shape& shape, const Tensor& random_state) {
  const Op op({"rand", "RandomUniform"}, random_state);
  return random_values(op, RandomValues::kUniform, shape, DType::kFloat32, {}, random_state);
}

Tensor randn(const Shape& shape, const Tensor& random_state) {
  const Op op({"randn", "RandomStandardNormal"}, random_state);
  return random_values(op, RandomValues::kNormal, shape, DType::kFloat32, {}, random_state);
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, const Tensor& random_state, DType dtype) {
  const Op op({"randint", "RandomUniformInt"}, random_state);
  op.require(low < high, "the range is [{}, {}), expected one that is not empty", low, high);
  op.require(dtype == DType::kInt64 || (dtype == DType::kInt32 && low >= INT32_MIN && high - 1 <= INT32_MAX),
             "got {} for the range [{}, {}), expected int64, or int32 if that holds it", dtype, low, high);
  return random_integers(op, low, static_cast<uint64_t>(high) - static_cast<uint64_t>(low), shape, dtype, random_state);
}

Tensor randperm(int64_t count, const Tensor& random_state) {
  const Op op({"randperm", "RandomShuffle"}, random_state);
  op.require(count >= 0 && count <= INT32_MAX, "the count is {}, expected 0 to 2^31 - 1", count);
  return sorted_positions(random_integers(op, 0, UINT64_MAX, {count}, DType::kInt64, random_state), count, false);
}

Tensor bernoulli(const Tensor& probabilities, const Tensor& random_state) {
  const Op op({"bernoulli", "Bernoulli"}, probabilities);
  const Tensor chances = op.floating_input(probabilities, "the probability");
  Tensor y = random_values(op, RandomValues::kBernoulli, chances.shape(), chances.dtype(), chances, random_state);
  check_range(op, chances, 0, 1, "a probability is outside [0, 1]");
  return y;
}

Tensor multinomial(const Tensor& weights, int64_t count, const Tensor& random_state, bool replacement) {
  const Op op({"multinomial", "Multinomial"}, weights);
  const Tensor x = op.floating_input(weights, "the weight");
  op.require(x.rank() >= 1 && cols(x) >= 1 && cols(x) <= INT32_MAX,
             "the weights have shape {}, expected [..., n], with an n of 1 to 2^31 - 1", x.shape());
  op.require(count >= 0 && (replacement || count <= cols(x)), "cannot draw {} of {}{}", count, cols(x),
             count < 0 ? "" : " without replacement");
  Shape shape = x.shape();
  shape[-1] = count;
  if (replacement && count > 1) return sample_with_replacement(op, x, shape, random_state);

  const Tensor scores = random_values(op, RandomValues::kRace, x.shape(), DType::kFloat32, x, random_state);
  Tensor positions = sorted_positions(scores, count, true);
  const Tensor best = op.output(shape, DType::kFloat32);
  take(best, scores, x.rank() - 1, positions);
  check_range(op, best, 0, FLT_MAX, kBadWeights);
  return positions;
}

}  // namespace berth

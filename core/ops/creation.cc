#include "berth/core/ops/creation.h"

#include <cmath>
#include <numbers>
#include <utility>

#include "core/ops/building_blocks.h"
#include "kernels/shared/elementwise/sequences.h"

namespace berth {
namespace {

Tensor uploaded(const Op& op, std::span<const std::byte> bytes, const Shape& shape, DType dtype) {
  Tensor result = op.output(shape, dtype);
  runtime::upload(op.device(), buffer(result).data, bytes.data(), bytes.size());
  return result;
}

Tensor progression(const Op& op, uint64_t first, uint64_t step, int64_t count, DType dtype) {
  const auto fits = [=](int64_t position) {
    return std::in_range<int32_t>(static_cast<int64_t>(first + step * position));
  };
  const bool is_narrow = count == 0 || (fits(0) && fits(count - 1));
  op.require(is_narrow || dtype != DType::kInt32, "the values do not fit int32; ask for int64");
  const Tensor values = op.output({count}, is_narrow && dtype != DType::kInt64 ? DType::kInt32 : DType::kInt64);
  runtime::launch(op.device(), kernels::IntegerSequence{{1, count}, buffer(values), first, step});
  return converted(values, dtype);
}

}  // namespace

Tensor constant(const std::vector<float>& values, const Shape& shape, std::string_view name) {
  const Op op({"constant", "Const"}, name);
  op.require(std::ssize(values) == shape.numel(), "got {} values, expected {} for shape {}", values.size(),
             shape.numel(), shape);
  return uploaded(op, std::as_bytes(std::span(values)), shape, DType::kFloat32);
}

Tensor from_integers(const std::vector<int64_t>& values, const Shape& shape, DType dtype) {
  const Op op({"from_integers", "Const"});
  op.require(std::ssize(values) == shape.numel(), "got {} values, expected {} for shape {}", values.size(),
             shape.numel(), shape);
  return converted(uploaded(op, std::as_bytes(std::span(values)), shape, DType::kInt64), dtype);
}

Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype) {
  const Op op({"from_bytes", "Const"});
  const size_t expected = shape.numel() * size_of(dtype);
  op.require(bytes.size() == expected, "got {} bytes, expected {} for {} {}", bytes.size(), expected, dtype, shape);
  return uploaded(op, bytes, shape, dtype);
}

Tensor empty(const Shape& shape, DType dtype) { return Op({"empty", "Empty"}).output(shape, dtype); }

Tensor full(const Shape& shape, double value, DType dtype) {
  const Op op({"full", "Fill"});
  Tensor result = op.output(shape, dtype);
  fill(result, value);
  return result;
}

Tensor zeros(const Shape& shape, DType dtype) { return full(shape, 0, dtype); }

Tensor ones(const Shape& shape, DType dtype) { return full(shape, 1, dtype); }

Tensor arange(int64_t count, DType dtype) {
  const Op op({"arange", "Range"});
  op.require(count >= 0 && count <= INT32_MAX, "the count is {}, expected 0 to 2^31 - 1", count);
  return progression(op, 0, 1, count, dtype);
}

Tensor arange(int64_t begin, int64_t end, int64_t step, DType dtype) {
  const Op op({"arange", "Range"});
  op.require(step > 0 ? begin <= end : step < 0 && begin >= end, "a step of {} does not lead from {} to {}", step,
             begin, end);
  const auto magnitude = [step](uint64_t value) { return step > 0 ? value : 0 - value; };
  const uint64_t distance = magnitude(static_cast<uint64_t>(end) - static_cast<uint64_t>(begin));
  const uint64_t count = distance == 0 ? 0 : (distance - 1) / magnitude(step) + 1;
  op.require(count <= INT32_MAX, "the range has {} values, expected under 2^31", count);
  return progression(op, begin, step, static_cast<int64_t>(count), dtype);
}

Tensor linspace(double first, double last, int64_t count, DType dtype) {
  const Op op({"linspace", "LinSpace"});
  op.require(count >= 0 && count <= INT32_MAX, "the count is {}, expected 0 to 2^31 - 1", count);
  op.require(is_floating(dtype), "the result would be {}, expected a floating dtype", dtype);
  Tensor result = op.output({count}, dtype);
  const double step = count > 1 ? (last - first) / static_cast<double>(count - 1) : 0;
  runtime::launch(op.device(), kernels::Linspace{{1, count}, buffer(result), first, last, step});
  return result;
}

Tensor zeros(const Shape& shape, MemoryUse use) {
  const Op op({"zeros", "Fill"});
  Tensor result = allocate(op.device(), shape, DType::kFloat32, use);
  clear(result);
  return result;
}

Tensor uniform(const Shape& shape, float low, float high, Random& random) {
  const Op op({"uniform", "RandomUniform"});
  op.require(low <= high, "the range is [{}, {}), expected the lower bound first", low, high);
  std::vector<float> values(shape.numel());
  for (float& value : values) value = random.uniform(low, high);
  return uploaded(op, std::as_bytes(std::span(values)), shape, DType::kFloat32);
}

Tensor normal(const Shape& shape, float mean, float deviation, Random& random) {
  const Op op({"normal", "RandomStandardNormal"});
  op.require(deviation >= 0, "the deviation is {}, expected at least 0", deviation);
  std::vector<float> values(shape.numel());
  // Box and Muller's transform.
  for (float& value : values) {
    const float radius = std::sqrt(-2 * std::log(1 - random.uniform()));
    value = mean + deviation * radius * std::cos(random.uniform(0, 2 * std::numbers::pi_v<float>));
  }
  return uploaded(op, std::as_bytes(std::span(values)), shape, DType::kFloat32);
}

}  // namespace berth

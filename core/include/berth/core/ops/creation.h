// Ops that make tensors, on the current device.
#pragma once

#include "berth/allocator/allocator.h"
#include "berth/core/ops/dropout.h"
#include "berth/core/random.h"
#include "berth/core/tensor.h"

namespace berth {

// `name` appears in the placement log.
Tensor constant(const std::vector<float>& values, const Shape& shape, std::string_view name = {});
// A value that an integer `dtype` cannot hold becomes the nearest that it can.
Tensor from_integers(const std::vector<int64_t>& values, const Shape& shape, DType dtype = DType::kInt64);
// Copies row-major elements of `dtype` from the host.
Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype);

// The elements are whatever the memory held.
Tensor empty(const Shape& shape, DType dtype = DType::kFloat32);
Tensor full(const Shape& shape, double value, DType dtype = DType::kFloat32);
Tensor zeros(const Shape& shape, DType dtype = DType::kFloat32);
Tensor ones(const Shape& shape, DType dtype = DType::kFloat32);
// 0, 1, 2 and so on.
Tensor arange(int64_t count, DType dtype = DType::kInt32);
// From `begin` up to, and without, `end`. The step may be negative.
Tensor arange(int64_t begin, int64_t end, int64_t step = 1, DType dtype = DType::kInt32);
// `count` evenly spaced values, from `first` to `last`, in a floating dtype.
Tensor linspace(double first, double last, int64_t count, DType dtype = DType::kFloat32);
// Float32 zeros that memory reports count under `use`.
Tensor zeros(const Shape& shape, MemoryUse use);
// These are drawn on the host, and are the same on every device.
Tensor uniform(const Shape& shape, float low, float high, Random& random);
Tensor normal(const Shape& shape, float mean, float deviation, Random& random);

// The rest are drawn on the device: the scope's, or else that of their first tensor. Each call advances a state from
// make_random_state(), so a captured step draws new values in every replay. A module that keeps the state as
// Role::kRandomState goes on with the same sequence after a resume. All devices draw the same bits.
Tensor rand(const Shape& shape, const Tensor& random_state);   // Float32, in [0, 1).
Tensor randn(const Shape& shape, const Tensor& random_state);  // Float32, from the standard normal distribution.
// In [low, high), as int32 or int64.
Tensor randint(int64_t low, int64_t high, const Shape& shape, const Tensor& random_state, DType dtype = DType::kInt32);
// The int32 numbers below `count`, shuffled.
Tensor randperm(int64_t count, const Tensor& random_state);
// One with each probability, and otherwise zero, in the probabilities' floating dtype.
Tensor bernoulli(const Tensor& probabilities, const Tensor& random_state);
// Int32 [..., count]: positions along the last axis of `weights`, each drawn in proportion to its weight. A weight of
// zero is never drawn. Negative, infinite or NaN weights, or too few positive ones, are an InvalidArgument at the next
// wait for the device.
Tensor multinomial(const Tensor& weights, int64_t count, const Tensor& random_state, bool replacement = false);

}  // namespace berth

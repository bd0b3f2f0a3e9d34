// More definitions in the manner of reference.h: the ops that work along axes, and the layers made of them.
#pragma once

#include "berth/core/ops/loss.h"
#include "berth/core/ops/spatial.h"
#include "tests/core/ops/reference.h"

namespace berth::test::math {

using Line = std::vector<double>;

// Replaces each line along an axis with one of `size`.
Array along(const Array& x, int axis, int64_t size, const std::function<Line(const Line&)>& function);
// The axes are in ascending order, and none is negative.
Array fold(const Array& x, const Shape& axes, bool keep_axes, const std::function<double(const Line&)>& function);

double total(const Line& line);
double average(const Line& line);
double variance(const Line& line, int correction);
// Of the first NaN, or else of the first element that is largest when multiplied by `sign`.
double position_of_extreme(const Line& line, int sign);
// The mean of `x` where `chooser` has its extreme.
Array extreme(const Array& x, const Array& chooser, const Shape& axes, bool keep_axes, int sign);

// The leading axes broadcast. Both have two axes or more.
Array batched_matmul(const Array& a, const Array& b);
Array gather(const Array& x, int axis, const Array& indices);
Array index_select(const Array& x, int axis, const Array& indices);

Array log_softmax(const Array& x, int axis);
Array softmax(const Array& x, int axis);
// Before dropout. `added` broadcasts to the scores.
Array attention_weights(const Array& q, const Array& k, const Array& added, double scale, bool causal, int64_t offset);
// Without gamma and beta. Layer norm is this with one group, on [rows, 1, width].
Array group_norm(const Array& x, int64_t groups, double epsilon);

Array reduced(const Array& losses, Reduction reduction);
// `targets` holds class numbers or probabilities.
Array cross_entropy(const Array& logits, const Array& targets, const Array& weights,
                    const CrossEntropyOptions& options);

Array avg_pool2d(const Array& x, const AvgPoolOptions& options);
Array max_pool2d(const Array& x, const MaxPoolOptions& options);
Array adaptive_avg_pool2d(const Array& x, Size2 size);
Array resize(const Array& x, Size2 size, Interpolation interpolation);
Array conv_transpose2d(const Array& x, const Array& weights, const Conv2dOptions& options, Size2 output_padding);

}  // namespace berth::test::math

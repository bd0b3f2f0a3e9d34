// More definitions in the manner of reference.h: the ops that pick and place elements.
#pragma once

#include <string_view>

#include "tests/core/ops/layer_reference.h"

namespace berth::test::math {

using Position = Shape;  // An index for each axis.

double element(const Array& x, const Position& at);
Array tabulate(const Shape& shape, const std::function<double(const Position&)>& function);

Array sorted_positions(const Array& x, int axis, int64_t count, bool descending);
Array scatter(Array x, int axis, const Array& indices, const Array& source, bool add);
// The equation has only letters, commas and "->". Axes of size one broadcast.
Array einsum(std::string_view equation, const Arrays& operands);
Array grid_sample(const Array& x, const Array& grid, const GridSampleOptions& options);

}  // namespace berth::test::math

#include "core/ops/selection.h"

#include "berth/core/ops/indexing.h"
#include "berth/core/ops/layout.h"
#include "core/op_trace.h"
#include "core/ops/integers.h"
#include "core/ops/scatter.h"

namespace berth {
namespace {

// Int32: the row-major positions of the elements that are not zero.
std::vector<int32_t> find_nonzero(const Op& op, const Tensor& x) {
  op.require(x.numel() <= INT32_MAX, "shape {} is too large for a mask, expected under 2^31 elements", x.shape());
  std::vector<uint8_t> mask(x.numel());
  (is_mask(x.dtype()) ? x : x != 0).read(std::as_writable_bytes(std::span(mask)));
  std::vector<int32_t> found(mask.size() + 1);
  int32_t* next = found.data();
  for (size_t i = 0; i < mask.size(); ++i) {
    *next = static_cast<int32_t>(i);
    next += mask[i] != 0 ? 1 : 0;
  }
  found.resize(next - found.data());
  return found;
}

Tensor uploaded(const Device& device, const std::vector<int32_t>& values, const Shape& shape) {
  Tensor result = allocate(device, shape, DType::kInt32);
  if (!values.empty()) runtime::upload(device, buffer(result).data, values.data(), values.size() * sizeof(int32_t));
  return result;
}

Tensor mask_positions(const Op& op, const Tensor& mask) {
  BERTH_TRACE_OP("indexing by a mask", mask_positions(op, mask), mask);
  const std::vector<int32_t> found = find_nonzero(op, mask);
  return uploaded(op.device(), found, {std::ssize(found)});
}

// Checked int32 indices, from ones that may count from the end of an axis of `x`. A trace lists `x`, as that axis may
// be dynamic even if the indices are constant.
Tensor from_start(const Op& op, const Tensor& indices, const Tensor& x, int64_t size) {
  BERTH_TRACE_OP("index", from_start(op, indices, x, size), indices, x, size);
  const Tensor given = op.input(indices, "an index");
  const Tensor wrapped = op.output(indices.shape(), DType::kInt32);
  compute_integers(wrapped, {.kind = kernels::IntegerOp::kWrap, .value = size}, {&given});
  return index_input(op, wrapped, "the indices", size);
}

int axes_taken(const Op& op, const TensorIndex& index) {
  if (index.marker) return 0;
  if (index.position || index.slice) return 1;
  op.require(index.tensor.defined(), "an index is an undefined tensor");
  op.require(!is_floating(index.tensor.dtype()), "an index is {}, expected int32 or int64, or a uint8 or bool mask",
             index.tensor);
  return is_mask(index.tensor.dtype()) ? index.tensor.rank() : 1;
}

}  // namespace

Selection::Selection(const Op& op, const Tensor& x, std::span<const TensorIndex> indices) {
  int spare = x.rank();
  int ellipses = 0;
  for (const TensorIndex& index : indices) {
    spare -= axes_taken(op, index);
    ellipses += index.marker == kEllipsis ? 1 : 0;
  }
  op.require(spare >= 0, "got indices for {} axes of shape {}", x.rank() - spare, x.shape());
  op.require(ellipses <= 1, "got {} ellipses, expected at most one", ellipses);

  int source = 0;  // The next axis of x, and that of the view.
  int axis = 0;
  Shape indexed;  // The view's axes that tensors index.
  double total = 1;
  for (const TensorIndex& index : indices) {
    if (index.marker == kEllipsis) {
      source += spare;
      axis += spare;
    } else if (index.marker) {
      steps_.push_back({ViewStep::kNewAxis, axis++});
    } else if (index.position) {
      const int64_t size = x.shape()[source];
      op.require(*index.position >= -size && *index.position < size, "axis {} of shape {} has no index {}", source,
                 x.shape(), *index.position);
      steps_.push_back({ViewStep::kSelect, axis, *index.position});
      ++source;
    } else if (index.slice) {
      const int64_t size = x.shape()[source++];
      const auto bound = [size](int64_t at) { return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size); };
      const auto& [begin, end, step] = *index.slice;
      const int64_t first = bound(begin.value_or(0));
      if (begin || end || step != 1) {
        steps_.push_back({ViewStep::kSlice, axis, first, std::max(first, bound(end.value_or(size))), step});
      }
      ++axis;
    } else {
      const Tensor& given = index.tensor;
      const int taken = axes_taken(op, index);
      const Shape sizes(std::span(x.shape().begin() + source, taken));
      const bool is_masked = is_mask(given.dtype());
      op.require(!is_masked || given.shape() == sizes, "a mask has shape {}, expected {} for shape {} from axis {} on",
                 given.shape(), sizes, x.shape(), source);
      total *= static_cast<double>(sizes.numel());
      op.require(total <= INT32_MAX, "the indexed axes of shape {} have 2^31 elements or more", x.shape());
      const Tensor own = is_masked ? mask_positions(op, given) : from_start(op, given, x, sizes.numel());
      op.require(is_view() || broadcast_shapes(positions_.shape(), own.shape()),
                 "indices of shapes {} and {} do not broadcast", is_view() ? Shape() : positions_.shape(), own.shape());
      positions_ = is_view() ? own : positions_ * sizes.numel() + own;
      // A mask with no axes keeps or drops a new one.
      if (taken == 0) steps_.push_back({ViewStep::kNewAxis, axis});
      for (int i = 0; i < std::max(taken, 1); ++i) indexed.push_back(axis++);
      source += taken;
    }
  }

  // Axes that are not adjacent go to the front.
  count_ = indexed.rank();
  if (count_ == 0) return;
  if (indexed[-1] - indexed[0] + 1 == count_) {
    first_ = static_cast<int>(indexed[0]);
    return;
  }
  order_ = indexed;
  for (int other = 0; other < axis + x.rank() - source; ++other) {
    if (std::ranges::count(indexed, other) == 0) order_.push_back(other);
  }
}

Tensor Selection::view_of(const Tensor& x) const {
  Tensor view = x;
  for (const ViewStep& each : steps_) {
    view = each.kind == ViewStep::kSelect  ? select(view, each.axis, each.begin)
           : each.kind == ViewStep::kSlice ? slice(view, each.axis, each.begin, each.end, each.step)
                                           : unsqueeze(view, each.axis);
  }
  return view;
}

Tensor Selection::arranged(const Tensor& x) const {
  return order_.rank() == 0 ? view_of(x) : permute(view_of(x), order_);
}

Shape Selection::joined_shape(const Shape& arranged) const {
  Shape shape(std::span(arranged.begin(), first_));
  shape.push_back(Shape(std::span(arranged.begin() + first_, count_)).numel());
  for (int axis = first_ + count_; axis < arranged.rank(); ++axis) shape.push_back(arranged[axis]);
  return shape;
}

Tensor Selection::read(const Tensor& x) const {
  Tensor part = arranged(x);
  if (is_view()) return part;
  return index_select(count_ == 1 ? part : reshape(part, joined_shape(part.shape())), first_, positions_);
}

void Selection::write(const Op& op, const Tensor& x, const Tensor& values, bool add) const {
  const NoGradScope no_grad;
  const Tensor part = arranged(internal_view(x));
  Shape shape = part.shape();
  if (!is_view()) {
    shape = Shape(std::span(part.shape().begin(), first_));
    for (const int64_t size : positions_.shape()) shape.push_back(size);
    for (int axis = first_ + count_; axis < part.rank(); ++axis) shape.push_back(part.shape()[axis]);
  }
  const std::optional<Shape> strides = broadcast_strides(values, shape);
  op.require(strides.has_value(), "the values have shape {}, expected one that broadcasts to {}", values.shape(),
             shape);
  if (is_view()) return add ? void(part += values) : part.copy_from(values);

  for (int axis = 0; axis < part.rank(); ++axis) {
    op.require(part.strides()[axis] != 0 || part.shape()[axis] <= 1 || part.numel() == 0,
               "the tensor is broadcast, so its elements share memory; write to a contiguous() copy");
  }
  const Tensor spread = view(values, shape, *strides);
  const Tensor source = overlap(values, part) ? clone(spread) : spread;
  const Tensor positions = positions_.device() == x.device() ? positions_ : transfer(positions_, x.device());
  note_write(part);
  const Tensor packed = as_packed(part);
  const Shape joined = joined_shape(part.shape());
  scatter_into(reshaped(packed, joined), first_, along_axis(positions, joined.rank(), first_), source, {.add = add});
  if (!part.is_contiguous()) copy(part, packed);
}

Tensor Tensor::operator[](const TensorIndex& index) const { return (*this)[std::initializer_list<TensorIndex>{index}]; }

Tensor Tensor::operator[](std::initializer_list<TensorIndex> indices) const {
  Selection selection(Op("index", device()), *this, indices);
  Tensor result = selection.read(*this);
  if (result.impl_ == impl_) result = rank() == 0 ? reshape(*this, {}) : slice(*this, 0, 0, shape()[0]);
  result.impl().subscript = std::make_shared<const Subscript>(Subscript{impl_, result.impl_, std::move(selection)});
  return result;
}

Tensor nonzero(const Tensor& x) {
  BERTH_TRACE_OP("nonzero", nonzero(x), x);
  const Op op({"nonzero", "Where"}, x);
  op.require(x.defined(), "x is an undefined tensor");
  const std::vector<int32_t> found = find_nonzero(op, x);
  const Shape& shape = x.shape();
  std::vector<int32_t> positions(found.size() * shape.rank());
  for (size_t i = 0; i < found.size(); ++i) {
    int32_t rest = found[i];
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      const auto size = static_cast<int32_t>(shape[axis]);
      positions[i * shape.rank() + axis] = rest % size;
      rest /= size;
    }
  }
  return uploaded(op.device(), positions, {std::ssize(found), shape.rank()});
}

}  // namespace berth

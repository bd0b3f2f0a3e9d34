#include "core/tensor/tensor_impl.h"

#include "core/op_trace.h"
#include "runtime/launch.h"

namespace berth {
namespace {

// The distance between rows, if it is the same throughout and each row is packed.
std::optional<int64_t> row_pitch(const TensorImpl& x) {
  const int rank = x.shape.rank();
  const int64_t width = rank == 0 ? 1 : x.shape[-1];
  if (x.shape.numel() == 0) return width;
  if (width > 1 && x.strides[-1] != 1) return std::nullopt;
  std::optional<int64_t> pitch;
  int64_t expected = 0;
  for (int axis = rank - 2; axis >= 0; --axis) {
    if (x.shape[axis] == 1) continue;
    if (!pitch) pitch = expected = x.strides[axis];
    if (x.strides[axis] != expected || *pitch < width) return std::nullopt;
    expected *= x.shape[axis];
  }
  return pitch.value_or(width);
}

}  // namespace

void TensorImpl::join_aliases() {
  Storage::Aliases& list = storage->aliases();
  const std::lock_guard lock(list.lock);
  if (is_listed) return;
  is_listed = true;
  previous_alias = nullptr;
  next_alias = list.first;
  if (next_alias != nullptr) next_alias->previous_alias = this;
  list.first = this;
}

void TensorImpl::leave_aliases() {
  if (!is_listed) return;
  Storage::Aliases& list = storage->aliases();
  const std::lock_guard lock(list.lock);
  (previous_alias != nullptr ? previous_alias->next_alias : list.first) = next_alias;
  if (next_alias != nullptr) next_alias->previous_alias = previous_alias;
  is_listed = false;
}

void for_each_alias(const Tensor& x, const std::function<void(TensorImpl&)>& visit) {
  TensorImpl& own = x.impl();
  const Footprint bytes = footprint(own);
  Storage::Aliases& list = own.storage->aliases();
  const std::lock_guard lock(list.lock);
  visit(own);
  for (TensorImpl* alias = list.first; alias != nullptr; alias = alias->next_alias) {
    if (alias != &own && footprint(*alias).overlaps(bytes)) visit(*alias);
  }
}

Shape packed_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t step = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= shape[axis];
  }
  return strides;
}

Tensor allocate(const Device& device, const Shape& shape, DType dtype, MemoryUse use) {
  const size_t bytes = shape.numel() * size_of(dtype);
  runtime::will_allocate(device, bytes);
  auto storage = std::make_shared<Storage>(device, bytes, use);
  return Tensor(std::make_shared<TensorImpl>(std::move(storage), 0, shape, packed_strides(shape), dtype));
}

Tensor view(const Tensor& x, const Shape& shape, const Shape& strides, int64_t offset) {
  TensorImpl& base = x.impl();
  auto result = std::make_shared<TensorImpl>(base.storage, base.offset + offset, shape, strides, base.dtype);
  result->is_internal = base.is_internal;
  if (!base.is_internal) {
    base.join_aliases();
    result->join_aliases();
  }
  return Tensor(std::move(result));
}

Tensor internal_view(const Tensor& x) {
  const TensorImpl& base = x.impl();
  auto result = std::make_shared<TensorImpl>(base.storage, base.offset, base.shape, base.strides, base.dtype);
  result->is_internal = true;
  return Tensor(std::move(result));
}

Tensor narrow(const Tensor& x, int axis, int64_t begin, int64_t size) {
  Shape shape = x.shape();
  shape[axis] = size;
  return view(x, shape, x.strides(), begin * x.strides()[axis]);
}

Tensor permuted(const Tensor& x, const Shape& axes) {
  Shape shape;
  Shape strides;
  for (const int64_t axis : axes) {
    shape.push_back(x.shape()[static_cast<int>(axis)]);
    strides.push_back(x.strides()[static_cast<int>(axis)]);
  }
  return view(x, shape, strides);
}

std::optional<Shape> broadcast_strides(const Tensor& x, const Shape& shape) {
  const TensorImpl& from = x.impl();
  if (from.shape.rank() > shape.rank()) return std::nullopt;
  Shape strides = shape;
  for (int axis = -shape.rank(); axis < 0; ++axis) {
    if (axis >= -from.shape.rank() && from.shape[axis] != 1 && from.shape[axis] != shape[axis]) return std::nullopt;
    strides[axis] = from.step_along(axis);
  }
  return strides;
}

Footprint footprint(const TensorImpl& x) {
  if (x.shape.numel() == 0) return {};
  const auto bytes = static_cast<int64_t>(size_of(x.dtype));
  int64_t last = x.offset;
  for (int axis = 0; axis < x.shape.rank(); ++axis) last += (x.shape[axis] - 1) * x.strides[axis];
  return {x.offset * bytes, (last + 1) * bytes, row_pitch(x).value_or(0) * bytes,
          (x.shape.rank() == 0 ? 1 : x.shape[-1]) * bytes};
}

bool overlap(const Tensor& a, const Tensor& b) {
  // By address, since wrapped memory may be in several storages.
  const auto in_memory = [](const Tensor& x) {
    const auto base = reinterpret_cast<intptr_t>(x.impl().storage->data());
    const Footprint part = footprint(x);
    return Footprint{base + part.begin, base + part.end, part.pitch, part.width};
  };
  return a.device() == b.device() && in_memory(a).overlaps(in_memory(b));
}

void note_write(const Tensor& x) {
  will_use(x, Need::kWrite);
  x.impl().storage->note_write(footprint(x));
}

kernels::Buffer buffer(const Tensor& x) {
  if (!x.defined()) return {};
  if (const OpTracer* tracer = OpTracer::current()) tracer->refuse_untraced_use(*x.impl().storage);
  const TensorImpl& t = x.impl();
  if (t.storage->deferred().has_any) run_deferred_writes(x, Need::kAddress);
  std::byte* base = t.storage->data();
  return {base == nullptr ? nullptr : base + t.offset * size_of(t.dtype),
          t.dtype == DType::kBool ? DType::kUInt8 : t.dtype};
}

int64_t rows(const Tensor& x) {
  int64_t count = 1;
  for (int axis = 0; axis + 1 < x.rank(); ++axis) count *= x.shape()[axis];
  return count;
}

bool is_matrix(const Tensor& x) { return row_pitch(x.impl()).has_value(); }

bool Tensor::is_contiguous() const { return row_pitch(impl()) == cols(*this); }

kernels::Matrix matrix(const Tensor& x) {
  if (!x.defined()) return {};
  return {buffer(x), row_pitch(x.impl()).value()};
}

}  // namespace berth

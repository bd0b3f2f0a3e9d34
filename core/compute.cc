#include "core/compute.h"

#include <bit>
#include <utility>

#include "core/ops/integers.h"
#include "runtime/launch.h"

namespace berth {

static_assert(Shape::kMaxRank == kernels::kMaxRank);

namespace {

// The copy is refreshed in place unless someone still reads it, so that a captured step's graphs stay valid.
std::shared_ptr<Storage> current_rounded(const std::shared_ptr<Storage>& parameters, DType dtype) {
  Storage::Rounded& kept = parameters->rounded();
  const std::lock_guard lock(kept.mutex);
  if (kept.dtype == dtype && kept.version == parameters->version()) return kept.storage;
  const Shape all{static_cast<int64_t>(parameters->bytes() / sizeof(float))};
  const auto whole = [&](const std::shared_ptr<Storage>& storage, DType of) {
    return Tensor(std::make_shared<TensorImpl>(storage, 0, all, Shape{1}, of));
  };
  const bool in_place = kept.dtype == dtype && kept.storage.use_count() == 1;
  const Tensor result =
      in_place ? whole(kept.storage, dtype) : allocate(parameters->device(), all, dtype, MemoryUse::kParameters);
  copy(result, whole(parameters, DType::kFloat32));
  kept.dtype = dtype;
  kept.version = parameters->version();
  return kept.storage = result.impl().storage;
}

}  // namespace

kernels::MapKernel lay_out(const Tensor& out, std::span<const Tensor* const> inputs, kernels::RowAxes& axes,
                           kernels::Strided& out_operand, kernels::Strided* input_operands) {
  constexpr size_t kMaxOperands = 4;
  const size_t operands = inputs.size() + 1;
  const TensorImpl* tensors[kMaxOperands] = {&out.impl()};
  for (size_t i = 1; i < operands; ++i) tensors[i] = &inputs[i - 1]->impl();
  const Shape& shape = tensors[0]->shape;

  // The axes that remain, innermost first. One joins the last if every operand steps evenly across the two.
  int64_t sizes[Shape::kMaxRank] = {1, 1};
  int starts[Shape::kMaxRank] = {};  // The innermost of the tensors' axes in each.
  int count = 0;
  for (int axis = -1; axis >= -shape.rank(); --axis) {
    if (shape[axis] == 1) continue;
    const auto steps_evenly = [&](const TensorImpl* x) {
      return x->step_along(axis) == x->step_along(starts[count - 1]) * sizes[count - 1];
    };
    if (count > 0 && std::all_of(tensors, tensors + operands, steps_evenly)) {
      sizes[count - 1] *= shape[axis];
    } else {
      starts[count] = axis;
      sizes[count++] = shape[axis];
    }
  }

  axes.count = std::max(count - 1, 1);
  int64_t rows = 1;
  for (int axis = 0; axis < axes.count; ++axis) rows *= axes.sizes[axis] = sizes[axis + 1];
  for (size_t i = 0; i < operands; ++i) {
    kernels::Strided& operand = i == 0 ? out_operand : input_operands[i - 1];
    operand.buffer = buffer(i == 0 ? out : *inputs[i - 1]);
    operand.col_stride = count == 0 ? 0 : tensors[i]->step_along(starts[0]);
    for (int axis = 1; axis < count; ++axis) operand.row_strides[axis - 1] = tensors[i]->step_along(starts[axis]);
  }
  return {.rows = rows, .cols = sizes[0]};
}

Tensor as_bits(const Tensor& x) {
  if (x.dtype() != DType::kInt32) return x;
  Tensor relabelled = internal_view(x);
  relabelled.impl().dtype = DType::kFloat32;
  return relabelled;
}

Tensor halves(const Tensor& x, bool high) {
  static_assert(std::endian::native == std::endian::little);
  will_use(x, Need::kAddress);
  Tensor view = internal_view(x);
  TensorImpl& impl = view.impl();
  impl.dtype = DType::kInt32;
  impl.offset = 2 * impl.offset + (high ? 1 : 0);
  for (int axis = 0; axis < x.rank(); ++axis) impl.strides[axis] *= 2;
  return view;
}

void copy(const Target& out, const Tensor& from) {
  const DType to = out.tensor.dtype();
  if (to == DType::kBool && from.dtype() != DType::kBool) {
    return compute(out, kernels::Logical(), from, from);
  }
  if ((to == DType::kInt64 || from.dtype() == DType::kInt64) && !is_floating(to) && !is_floating(from.dtype())) {
    return compute_integers(out.tensor, {.kind = kernels::IntegerOp::kCopy}, {&from});
  }
  if (from.dtype() == DType::kInt32 && out.tensor.dtype() == DType::kInt32) {
    return compute(as_bits(out.tensor), kernels::Copy{}, as_bits(from));
  }
  compute(out, kernels::Copy{}, from);
}

void fill(const Tensor& out, double value) {
  if (out.dtype() == DType::kBool) value = value != 0 ? 1 : 0;
  if (out.dtype() == DType::kInt64 && std::abs(value) < 0x1p63) return fill_integer(out, static_cast<int64_t>(value));
  const bool fits_int32 = out.dtype() == DType::kInt32 && value >= INT32_MIN && value <= INT32_MAX;
  if (!fits_int32) return compute(out, kernels::Fill{static_cast<float>(value)});
  compute(as_bits(out), kernels::Fill{std::bit_cast<float>(static_cast<int32_t>(value))});
}

void fill_integer(const Tensor& out, int64_t value) {
  if (out.dtype() != DType::kInt64) return fill(out, static_cast<double>(value));
  compute_integers(out, {.kind = kernels::IntegerOp::kFill, .value = value}, {});
}

void clear(const Target& out) {
  if (!out.accumulate) compute(out, kernels::Fill{0});
}

Tensor clone(const Tensor& x) {
  Tensor result = allocate_like(x);
  copy(result, x);
  return result;
}

Tensor as_packed(const Tensor& x) { return !x.defined() || x.is_contiguous() ? x : clone(x); }

Tensor as_matrix(const Tensor& x) { return !x.defined() || is_matrix(x) ? x : clone(x); }

Tensor transfer(const Tensor& x, const Device& device) {
  const Tensor from = as_packed(x);
  Tensor result = allocate(device, x.shape(), x.dtype());
  runtime::receive(device, buffer(result).data, x.device(), buffer(from).data, x.numel() * size_of(x.dtype()));
  return result;
}

Tensor rounded(const Tensor& weights, DType dtype) {
  if (weights.dtype() == dtype) return weights;
  const TensorImpl& master = weights.impl();
  if (master.storage->use() != MemoryUse::kParameters || master.storage->is_exposed()) {
    Tensor result = allocate(weights.device(), weights.shape(), dtype);
    copy(result, weights);
    return result;
  }

  return Tensor(std::make_shared<TensorImpl>(current_rounded(master.storage, dtype), master.offset, master.shape,
                                             master.strides, dtype));
}

void sum_rows(const Target& out, const Tensor& x, kernels::Term term, float scale) {
  if (cols(x) == 0) return;
  const Tensor terms = as_matrix(x);
  runtime::launch(x.device(),
                  kernels::SumRows{{rows(x), cols(x)}, matrix(terms), buffer(out.tensor), scale, term, out.accumulate});
}

void sum_all(const Target& out, std::span<const Tensor> tensors, kernels::Term term) {
  // One column would leave most lanes idle, so sum many, and then those.
  constexpr int64_t kColumns = 256;
  Tensor partial;
  bool accumulate = out.accumulate;
  for (const Tensor& x : tensors) {
    const Tensor terms = as_packed(x);
    const int64_t whole_rows = x.numel() / kColumns;
    if (whole_rows > 0) {
      const bool is_first = !partial.defined();
      if (is_first) partial = allocate(x.device(), {kColumns, 1}, DType::kFloat32);
      sum_rows({partial, !is_first}, view(terms, {whole_rows, kColumns}, {kColumns, 1}), term);
    }
    const Tensor rest = view(terms, {x.numel() % kColumns, 1}, {1, 1}, whole_rows * kColumns);
    if (!partial.defined()) {
      sum_rows({out.tensor, std::exchange(accumulate, true)}, rest, term);
    } else if (rest.numel() > 0) {
      sum_rows({partial, true}, rest, term);
    }
  }
  if (partial.defined()) sum_rows({out.tensor, accumulate}, partial);
}

}  // namespace berth

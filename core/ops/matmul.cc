#include "berth/core/ops/matmul.h"

#include "berth/core/ops/layout.h"
#include "core/op_trace.h"
#include "core/ops/building_blocks.h"
#include "core/ops/epilogue.h"
#include "core/tensor/deferred_write.h"
#include "kernels/backend.h"
#include "kernels/tuning.h"

namespace berth {
namespace {

using kernels::Epilogue;

// The matrices of a product's operand, as they lie in memory.
struct Stored {
  explicit Stored(const Tensor& x) : tensor(x) {
    const auto runs_along = [&x](int axis, int other) {
      return (x.shape()[axis] == 1 || x.strides()[axis] == 1) &&
             (x.shape()[other] == 1 || x.strides()[other] >= x.shape()[axis]);
    };
    if (runs_along(-1, -2)) return;
    is_transposed = runs_along(-2, -1);
    if (!is_transposed) tensor = clone(x);
  }

  kernels::Matrix matrix(int64_t offset) const {
    const int across = is_transposed ? -1 : -2;
    const int64_t pitch = tensor.shape()[across] == 1 ? tensor.shape()[-3 - across] : tensor.strides()[across];
    return {{data<std::byte>(tensor) + offset * size_of(tensor.dtype()), tensor.dtype()}, pitch};
  }

  Tensor tensor;
  bool is_transposed = false;
};

// With a row for each index of all axes but the last.
Tensor flat(const Tensor& x) {
  if (x.rank() == 2) return x;
  const Tensor source = as_matrix(x);
  return view(source, {rows(x), cols(x)}, {matrix(source).pitch, 1});
}

Shape leading_axes(const Tensor& x) { return Shape(std::span(x.shape().begin(), x.shape().end() - 2)); }

// What a product keeps, so that its result can also be evicted and computed again.
struct Factors {
  Saved a;
  Saved b;
  std::shared_ptr<Origin> origin;
};

Factors keep(const Tensor& result, const Tensor& a, const Tensor& b,
             const std::function<Tensor(const Tensor&, const Tensor&)>& product) {
  const Saved saved_a(a);
  const Saved saved_b(b);
  Sources sources = saved_a.sources();
  for (const auto& source : saved_b.sources()) sources.push_back(source);
  return {saved_a, saved_b,
          set_origin(result, {[=] { return product(saved_a.get(), saved_b.get()); }, sources,
                              static_cast<double>(result.numel()) * static_cast<double>(cols(a))})};
}

// Every row of `x` times one matrix, which is [n, k] if `by_transpose`.
struct RowProduct : DeferredWrite::Offer {
  RowProduct(const Tensor& x, const Tensor& weights, bool by_transpose, const Tensor& shift)
      : left(flat(x)),
        right(rounded(by_transpose ? transposed(weights) : weights, x.dtype())),
        bias(as_packed(shift)),
        shape(x.shape()) {
    shape[-1] = cols(right);
  }

  Tensor allocate_result() const { return allocate(left.device(), shape, left.dtype()); }

  // Gives the kernel to `use`. `before` is optional.
  template <class Use>
  auto with_kernel(const Tensor& y, Epilogue epilogue, const Tensor& before, const Use& use) const {
    const Stored a(left);
    const Stored b(right);
    return use(kernels::Matmul{rows(left),
                               cols(right),
                               cols(left),
                               a.matrix(0),
                               b.matrix(0),
                               matrix(y),
                               a.is_transposed,
                               b.is_transposed,
                               false,
                               data(bias),
                               {},
                               epilogue,
                               buffer(before).data});
  }

  // Whether it is worth waiting for an activation.
  bool takes_epilogue(const Tensor& y) const {
    constexpr int64_t kFewestResults = 1 << 14;
    const auto ask = [&](const kernels::Matmul& kernel) { return runtime::support(y.device(), kernel).takes; };
    return size_of(y.dtype()) == 2 && y.numel() >= kFewestResults && left.numel() > 0 && left.is_contiguous() &&
           (right.is_contiguous() || transposed(right).is_contiguous()) && with_kernel(y, Epilogue::kRelu, {}, ask);
  }

  void write(const Tensor& y, Epilogue epilogue = Epilogue::kNone, const Tensor& before = {}) const {
    if (epilogue == Epilogue::kNone) return multiply(flat(y), left, right, bias);
    with_kernel(y, epilogue, before, [&](const kernels::Matmul& kernel) { runtime::launch(y.device(), kernel); });
  }

  // The activated result, or if it `gives_input`, what the epilogue was applied to.
  Tensor run(Epilogue epilogue, bool gives_input) const {
    const Tensor y = allocate_result();
    const Tensor before = gives_input ? allocate_result() : Tensor();
    write(y, epilogue, before);
    return gives_input ? before : y;
  }

  Tensor left;
  Tensor right;
  Tensor bias;
  Shape shape;
  // Set if the op is recorded. The first is run() on the saved factors, for a result that has been evicted.
  std::function<Tensor(Epilogue, bool)> again;
  std::weak_ptr<Origin> origin;
};

// Writes `y`, or leaves it to the activation that may come next. The result is null in the first case.
std::shared_ptr<RowProduct> write_or_defer(const Tensor& y, const RowProduct& product, const Tensor& weights,
                                           std::string_view name, bool trains) {
  if (!product.takes_epilogue(y)) {
    product.write(y);
    return nullptr;
  }
  auto pending = std::make_shared<RowProduct>(product);
  const auto write = [pending, name, trains, layer = std::string(LayerLabel::current())](const Tensor& out) {
    const LayerLabel label(layer);
    const Op op(name, out.device());
    const kernels::TrainingScope training(trains);
    pending->write(out);
  };
  // An optimizer writes the rounded weights along with the float32 ones.
  DeferredWrite::defer(y, std::array{product.left, product.right, product.bias, weights}, write, pending);
  return pending;
}

Tensor rows_times_matrix(const Op& op, const Tensor& x, const Tensor& weights, bool by_transpose, const Tensor& bias) {
  const bool trains = Op::records({x, weights, bias});
  const kernels::TrainingScope training(trains);
  const ReadingScope reading;
  const RowProduct product(x, weights, by_transpose, bias);
  Tensor y = product.allocate_result();
  const std::shared_ptr<RowProduct> pending = write_or_defer(y, product, weights, OpLabel::current(), trains);
  if (!trains) return y;

  const auto again = [by_transpose, bias = save_optional(bias)](const Tensor& a, const Tensor& b) {
    return RowProduct(a, b, by_transpose, restore(bias));
  };
  const Factors kept = keep(
      y, x, weights, [again](const Tensor& a, const Tensor& b) { return again(a, b).run(Epilogue::kNone, false); });
  if (pending) {
    pending->origin = kept.origin;
    pending->again = [again, a = kept.a, b = kept.b](Epilogue epilogue, bool gives_input) {
      return again(a.get(), b.get()).run(epilogue, gives_input);
    };
  }
  op.record(y, {x, weights, bias}, [by_transpose, kept](const Tensor& gradient, Gradients& inputs) {
    const Tensor dy = flat(gradient);
    if (inputs.needed(2)) sum_rows(inputs.packed_target(2), dy);
    // The weights go first, so that a recomputed x is freed before its gradient takes memory.
    if (inputs.needed(1)) {
      const Tensor values = flat(kept.a.get());
      multiply(inputs.matrix_target(1), transposed(by_transpose ? dy : values), by_transpose ? values : dy);
    }
    if (const Target dx = inputs.matrix_target(0); dx.tensor.defined()) {
      const Tensor right = rounded(kept.b.get(), dy.dtype());
      multiply({flat(dx.tensor), dx.accumulate}, dy, by_transpose ? right : transposed(right));
    }
  });
  return y;
}

// Gives an input a * b, summed over the leading axes that it was broadcast along.
void give_product(Gradients& inputs, size_t input, const Shape& batch, const Tensor& a, const Tensor& b) {
  Shape shape = batch;
  shape.push_back(a.shape()[-2]);
  shape.push_back(cols(b));
  const Target target = inputs.packed_target(input);
  if (target.tensor.shape() == shape) return multiply(target, a, b);
  const Tensor whole = allocate(a.device(), shape, DType::kFloat32);
  multiply(whole, a, b);
  sum_to(target, whole);
}

Tensor batched_product(const Op& op, const Tensor& a, const Tensor& b, const Shape& batch) {
  const auto product = [batch](const Tensor& left, const Tensor& right) {
    Shape shape = batch;
    shape.push_back(left.shape()[-2]);
    shape.push_back(cols(right));
    Tensor result = allocate(left.device(), shape, left.dtype());
    multiply(result, left, rounded(right, left.dtype()));
    return result;
  };
  const kernels::TrainingScope training(Op::records({a, b}));
  Tensor y = product(a, b);
  if (!Op::records({a, b})) return y;
  op.record(y, {a, b}, [batch, kept = keep(y, a, b, product)](const Tensor& dy, Gradients& inputs) {
    if (inputs.needed(0)) give_product(inputs, 0, batch, dy, transposed(rounded(kept.b.get(), dy.dtype())));
    if (inputs.needed(1)) give_product(inputs, 1, batch, transposed(kept.a.get()), dy);
  });
  return y;
}

Tensor right_factor(const Op& op, const Tensor& b, std::string_view role, DType dtype) {
  Tensor right = op.floating_input(b, role);
  op.require(b.dtype() == dtype || b.dtype() == DType::kFloat32, "{} is {}, expected the first operand's {} or float32",
             role, b, dtype);
  return right;
}

}  // namespace

void multiply(const Target& out, const Tensor& a, const Tensor& b, const Tensor& bias) {
  if (out.tensor.numel() == 0 || cols(a) == 0) return bias.defined() ? copy(out, bias) : clear(out);
  if (cols(a) == 1 && !bias.defined()) return compute(out, kernels::Arithmetic{kernels::Operator::kMultiply}, a, b);
  const Stored left(a);
  const Stored right(b);
  const Stored result(out.tensor);

  // The leading axes, innermost first. One joins the last if every operand steps evenly across the two.
  kernels::BatchAxis axes[Shape::kMaxRank - 2];
  int count = 0;
  for (int axis = -3; axis >= -out.tensor.rank(); --axis) {
    const kernels::BatchAxis next{out.tensor.shape()[axis], left.tensor.impl().step_along(axis),
                                  right.tensor.impl().step_along(axis), out.tensor.impl().step_along(axis)};
    if (next.count == 1) continue;
    kernels::BatchAxis& last = axes[std::max(count - 1, 0)];
    if (count > 0 && next.a_step == last.a_step * last.count && next.b_step == last.b_step * last.count &&
        next.c_step == last.c_step * last.count) {
      last.count *= next.count;
    } else {
      axes[count++] = next;
    }
  }

  const Tensor shift = as_packed(bias);
  for (int64_t call = 0; call < axes[2].count * axes[3].count; ++call) {
    const auto offset = [&](int64_t kernels::BatchAxis::*step) {
      return call % axes[2].count * axes[2].*step + call / axes[2].count * axes[3].*step;
    };
    runtime::launch(a.device(), kernels::Matmul{a.shape()[-2],
                                                cols(b),
                                                cols(a),
                                                left.matrix(offset(&kernels::BatchAxis::a_step)),
                                                right.matrix(offset(&kernels::BatchAxis::b_step)),
                                                result.matrix(offset(&kernels::BatchAxis::c_step)),
                                                left.is_transposed,
                                                right.is_transposed,
                                                out.accumulate,
                                                data(shift),
                                                {axes[0], axes[1]}});
  }
}

Activated activate_in_product(const Tensor& y, const Tensor& x, Epilogue epilogue) {
  const auto pending = DeferredWrite::find<RowProduct>(x);
  if (!pending.offer) return {};
  const RowProduct& product = *pending.offer;
  const bool trains = Op::records({x});
  const std::shared_ptr<Origin> origin = product.origin.lock();
  if (trains && !origin) return {};
  const kernels::TrainingScope training(trains);
  const ReadingScope reading;
  // Another kernel might round differently, so an evicted result must come from the one that first wrote it.
  if (trains && epilogue == Epilogue::kTanhGelu) {
    if (!pending.write->replace([&](const Tensor& before) { product.write(y, epilogue, before); })) return {};
    origin->compute = [again = product.again, epilogue] { return again(epilogue, true); };
    return {true};
  }
  product.write(y, epilogue);
  if (!trains) return {true};
  return {true, set_origin(y, {[again = product.again, epilogue] { return again(epilogue, false); }, origin->sources,
                               origin->work})};
}

Tensor matmul(const Tensor& a, const Tensor& b, std::string_view name) {
  BERTH_TRACE_OP("matmul", matmul(a, b, name), a, b);
  const Op op({"matmul", "MatMul"}, a, name);
  const Tensor left = in_product_dtype(op.floating_input(a, "a"));
  const Tensor right = right_factor(op, b, "b", left.dtype());
  op.require(a.rank() >= 1 && b.rank() >= 1 && cols(a) == b.shape()[b.rank() == 1 ? 0 : -2],
             "got shapes {} and {}, expected [..., m, k] and [..., k, n]", a.shape(), b.shape());
  if (b.rank() == 1) return squeeze(rows_times_matrix(op, left, unsqueeze(right, 0), true, {}), -1);
  if (b.rank() == 2) return rows_times_matrix(op, left, right, false, {});
  if (a.rank() == 1) return squeeze(batched_product(op, unsqueeze(left, 0), right, leading_axes(b)), -2);
  const std::optional<Shape> batch = broadcast_shapes(leading_axes(a), leading_axes(b));
  op.require(batch.has_value(), "the leading axes of shapes {} and {} do not broadcast", a.shape(), b.shape());
  return batched_product(op, left, right, *batch);
}

Tensor linear(const Tensor& x, const Tensor& weights, const Tensor& bias) {
  BERTH_TRACE_OP("linear", linear(x, weights, bias), x, weights, bias);
  const Op op({"linear", "MatMul"}, x);
  const Tensor left = in_product_dtype(op.floating_input(x, "x"));
  const Tensor right = right_factor(op, weights, "the weight matrix", left.dtype());
  op.require(x.rank() >= 1 && weights.rank() == 2 && cols(x) == cols(weights),
             "x has shape {} and the weights {}, expected [..., k] and [n, k]", x.shape(), weights.shape());
  return rows_times_matrix(op, left, right, true, optional_parameter(op, bias, "the bias", {rows(weights)}));
}

}  // namespace berth

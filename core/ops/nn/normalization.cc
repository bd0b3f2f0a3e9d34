#include "berth/core/ops/normalization.h"

#include "berth/core/ops/layout.h"
#include "core/op_trace.h"
#include "core/ops/nn/norm_fusion.h"
#include "kernels/shared/norm/normalization.h"

namespace berth {
namespace {

// The inputs of a norm, on its device.
struct NormInputs {
  NormInputs(const Op& op, const Tensor& input, const Tensor& scale, const Tensor& shift, const Shape& shape,
             float epsilon)
      : x(input),
        gamma(optional_parameter(op, scale, "gamma", shape)),
        beta(optional_parameter(op, shift, "beta", shape)) {
    op.require(epsilon >= 0, "epsilon is {}, expected at least 0", epsilon);
  }

  Tensor x;
  Tensor gamma;
  Tensor beta;
};

// A layer norm or an RMS norm of the rows of a matrix.
struct RowNorm {
  Tensor x;
  Tensor gamma;
  Tensor beta;
  float epsilon;
  bool centers;

  // `from` is x, or one of the two terms that x is the sum of. The statistics are optional.
  kernels::LayerNorm kernel(const Tensor& y, const Tensor& from, const Tensor& statistics) const {
    return {
        {rows(y), cols(y)}, {matrix(from), {data(gamma), data(beta)}, data(statistics), centers}, epsilon, matrix(y)};
  }

  void write(const Tensor& y, const Tensor& statistics) const {
    const auto pending = DeferredWrite::find<PendingSum>(x);
    const auto add_too = [&](const Tensor& sum) {
      kernels::LayerNorm both = kernel(y, pending.offer->a, statistics);
      both.addend = matrix(pending.offer->b);
      both.sum = matrix(sum);
      runtime::launch(y.device(), both);
    };
    if (!pending.offer || !pending.write->replace(add_too)) runtime::launch(y.device(), kernel(y, x, statistics));
  }

  // Writes the result in `dtype` at once, and `y` only if something needs it.
  void write_rounded(const Tensor& y, DType dtype, const Tensor& statistics) const {
    auto offer = std::make_shared<PendingNorm>();
    offer->rounded = allocate(y.device(), y.shape(), dtype);
    write(offer->rounded, statistics);
    const auto write_later = [norm = *this](const Tensor& out) {
      const Op op(norm.centers ? "layer_norm" : "rms_norm", out.device());
      norm.write(out, {});
    };
    DeferredWrite::defer(y, std::array{x, gamma, beta}, write_later, offer);
  }
};

// The inputs are x, gamma and beta. `dy` may be in 16 bits though x is not.
void row_norm_gradient(const kernels::LayerNormOperands& operands, const Tensor& dy, Gradients& inputs) {
  if (inputs.needed(1) || inputs.needed(2)) {
    const Target dbeta = inputs.packed_target(2);
    const Target dgamma = inputs.packed_target(1);
    runtime::launch(dy.device(), kernels::LayerNormParameterGradient{{rows(dy), cols(dy)},
                                                                     operands,
                                                                     matrix(dy),
                                                                     matrix(dgamma.tensor),
                                                                     matrix(dbeta.tensor),
                                                                     dgamma.accumulate,
                                                                     dbeta.accumulate});
  }
  const auto write = [&](const Target& dx) {
    runtime::launch(dy.device(), kernels::LayerNormDataGradient{
                                     {rows(dy), cols(dy), 2}, operands, matrix(dy), matrix(dx.tensor), dx.accumulate});
  };
  if (dy.dtype() == operands.x.buffer.dtype) return write_over(dy, inputs, 0, write);
  if (inputs.needed(0)) write(inputs.packed_target(0));
}

// `dtype` is the one in which the result will probably be used.
Tensor normalize_rows(const Op& op, const NormInputs& in, float epsilon, bool centers, DType dtype) {
  const ReadingScope reading;
  const auto unfollowed = [](const Tensor& x) { return x.defined() ? internal_view(x) : x; };
  const Tensor x = as_matrix(in.x);
  const RowNorm norm{unfollowed(x), unfollowed(as_packed(in.gamma)), unfollowed(as_packed(in.beta)), epsilon, centers};
  const bool trains = Op::records({in.x, in.gamma, in.beta});
  Tensor y = op.output(x.shape(), x.dtype());
  const Tensor statistics = trains ? op.output({rows(x), 2}, DType::kFloat32) : Tensor();
  dtype == y.dtype() ? norm.write(y, statistics) : norm.write_rounded(y, dtype, statistics);
  if (!trains) return y;

  op.record(
      y, {in.x, in.gamma, in.beta},
      [statistics, centers, x = Saved(x), gamma = save_optional(norm.gamma)](const Tensor& dy, Gradients& inputs) {
        const Tensor values = x.get();
        const Tensor scale = restore(gamma);
        row_norm_gradient({matrix(values), {data(scale)}, data(statistics), centers}, as_matrix(dy), inputs);
      });
  return y;
}

Tensor normalize_last_axes(const Op& op, const Tensor& x, const Tensor& gamma, const Tensor& beta, float epsilon,
                           bool centers) {
  const Tensor input = op.floating_input(x, "x");
  const int axes = gamma.defined() ? std::max(gamma.rank(), 1) : 1;
  op.require(x.rank() >= axes, "x has shape {}, expected at least {} axes", x.shape(), axes);
  NormInputs in(op, input, gamma, beta, Shape(std::span(x.shape().end() - axes, axes)), epsilon);
  if (axes == 1) return normalize_rows(op, in, epsilon, centers, product_dtype(input));
  for (Tensor* each : {&in.x, &in.gamma, &in.beta}) {
    if (each->defined()) *each = flatten(*each, -axes);
  }
  return reshape(normalize_rows(op, in, epsilon, centers, input.dtype()), x.shape());
}

// A table of kernels::GroupSums over whole images.
Tensor group_sums(const kernels::Groups& groups, const Tensor& x, const Tensor& dy, kernels::Matrix centres) {
  const int64_t images = x.shape()[0];
  const int64_t length = std::min<int64_t>(groups.pixels, 64);
  const int64_t pieces = (groups.pixels + length - 1) / length;
  Tensor sums = allocate(x.device(), {images, pieces, 2, groups.channels}, DType::kFloat32);
  runtime::launch(x.device(), kernels::GroupSums{{images * pieces, groups.channels, length},
                                                 groups.pixels,
                                                 length,
                                                 pieces,
                                                 matrix(x),
                                                 matrix(dy),
                                                 centres,
                                                 data(sums)});
  if (pieces == 1) return sums;
  Tensor table = allocate(x.device(), {images, 1, 2, groups.channels}, DType::kFloat32);
  sum_to(table, sums);
  return table;
}

// The inputs are x, gamma and beta.
void group_norm_gradient(const kernels::Groups& groups, const Tensor& x, const Tensor& gamma, const Tensor& statistics,
                         const Tensor& dy, Gradients& inputs) {
  const Tensor table = group_sums(groups, x, dy, {buffer(statistics), 2 * groups.channels});
  const Tensor corrections = allocate_like(table);
  runtime::launch(
      dy.device(),
      kernels::GroupCorrections{
          {table.numel() / 2 / groups.size}, groups, {data(gamma)}, data(statistics), data(table), data(corrections)});
  if (inputs.needed(2)) sum_to(inputs.packed_target(2), narrow(table, 2, 0, 1));
  if (inputs.needed(1)) sum_to(inputs.packed_target(1), narrow(table, 2, 1, 1));
  write_over(dy, inputs, 0, [&](const Target& dx) {
    runtime::launch(dy.device(), kernels::GroupNormApply{{rows(x), cols(x)},
                                                         groups.pixels,
                                                         matrix(x),
                                                         {data(gamma)},
                                                         data(statistics),
                                                         matrix(dx.tensor),
                                                         matrix(dy),
                                                         data(corrections),
                                                         dx.accumulate});
  });
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Tensor& gamma, const Tensor& beta, float epsilon) {
  BERTH_TRACE_OP("layer_norm", layer_norm(x, gamma, beta, epsilon), x, gamma, beta, epsilon);
  return normalize_last_axes(Op({"layer_norm", "LayerNorm"}, x), x, gamma, beta, epsilon, true);
}

Tensor rms_norm(const Tensor& x, const Tensor& gamma, float epsilon) {
  BERTH_TRACE_OP("rms_norm", rms_norm(x, gamma, epsilon), x, gamma, Tensor(), epsilon);
  return normalize_last_axes(Op({"rms_norm", "RmsNorm"}, x), x, gamma, {}, epsilon, false);
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& gamma, const Tensor& beta, float epsilon) {
  BERTH_TRACE_OP("group_norm", group_norm(x, groups, gamma, beta, epsilon), x, groups, gamma, beta, epsilon);
  const Op op({"group_norm", "GroupNorm"}, x);
  const NormInputs in(op, op.floating_input(x, "x"), gamma, beta, {x.defined() ? cols(x) : 0}, epsilon);
  op.require(x.rank() >= 2 && groups >= 1 && cols(x) % groups == 0,
             "got shape {} and {} groups, expected [N, ..., C] and a divisor of C", x.shape(), groups);
  Tensor y = op.output(x.shape(), x.dtype());
  if (x.numel() == 0) {
    if (Op::records({in.x, in.gamma, in.beta})) op.record(y, {in.x, in.gamma, in.beta}, zero_gradients(3));
    return y;
  }

  const Tensor values = as_matrix(in.x);
  const Tensor scale = as_packed(in.gamma);
  const kernels::Groups layout{rows(x) / x.shape()[0], cols(x), cols(x) / groups};
  // Summing distances from one pixel keeps the variance accurate when the mean is large.
  const int64_t pitch = matrix(values).pitch;
  const kernels::Matrix centres{buffer(view(values, {}, {}, layout.pixels / 3 * pitch)), layout.pixels * pitch};
  const Tensor statistics = group_sums(layout, values, {}, centres);
  runtime::launch(op.device(),
                  kernels::GroupStatistics{{x.shape()[0] * groups}, layout, centres, epsilon, data(statistics)});
  runtime::launch(op.device(), kernels::GroupNormApply{{rows(x), cols(x)},
                                                       layout.pixels,
                                                       matrix(values),
                                                       {data(scale), data(as_packed(in.beta))},
                                                       data(statistics),
                                                       matrix(y)});
  if (!Op::records({in.x, in.gamma, in.beta})) return y;

  op.record(y, {in.x, in.gamma, in.beta},
            [layout, statistics, x = Saved(values), gamma = save_optional(scale)](const Tensor& dy, Gradients& inputs) {
              group_norm_gradient(layout, x.get(), restore(gamma), statistics, as_matrix(dy), inputs);
            });
  return y;
}

}  // namespace berth

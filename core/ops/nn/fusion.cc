#include "core/ops/nn/fusion.h"

#include "core/ops/nn/fusion_hooks.h"

namespace berth {

kernels::NormCoefficients norm_coefficients(const Tensor& table, int64_t first_channel) {
  float* first = data(table) + first_channel;
  const int64_t channels = cols(table);
  return {first, first + channels, first + 2 * channels, first + 3 * channels};
}

void Normalization::apply(const Tensor& y, const Tensor& residual, int64_t first_channel, const Tensor& copy) const {
  const Tensor part = narrow(x.get(), -1, first_channel, cols(y));
  const Tensor added = inner ? narrow(inner->norm->x.get(), -1, inner->first + first_channel, cols(y)) : residual;
  const kernels::NormApply plain{{rows(y), cols(y)}, matrix(part),  coefficients(first_channel),
                                 activation,         matrix(added), matrix(y)};
  if (!is_sum && !copy.defined()) return runtime::launch(y.device(), plain);
  runtime::launch(y.device(),
                  kernels::NormSum{plain, inner.has_value(),
                                   inner ? inner->norm->coefficients(inner->first + first_channel) : plain.coefficients,
                                   inner ? inner->norm->activation : Activation::kNone, outer, matrix(copy)});
}

Tensor packed_if_unwritten(const Tensor& x) {
  if (x.is_contiguous() || !is_in_vectors(x)) return x;
  const auto pending = DeferredWrite::find_around<PendingBatchNorm>(x);
  if (!pending.offer) return x;
  const Tensor packed = allocate_like(x);
  const bool has_written = pending.write->replace([&](const Tensor& out) {
    const Op op("batch_norm", out.device());
    const Tensor residual = pending.offer->residual_of(out);
    const auto write = [&](int64_t begin, int64_t end, const Tensor& copy) {
      const auto channels = [&](const Tensor& all) {
        return all.defined() ? narrow(all, -1, begin, end - begin) : all;
      };
      if (begin < end) pending.offer->norm->apply(channels(out), channels(residual), begin, copy);
    };
    const int64_t first = x.impl().offset - out.impl().offset;
    write(0, first, {});
    write(first + cols(x), cols(out), {});
    write(first, first + cols(x), packed);
  });
  return has_written ? packed : x;
}

bool scale_bytes_later(const Tensor& x, float scale, float shift, const Tensor& y) {
  // The CPU has no such stem.
  if (x.dtype() != DType::kUInt8 || x.rank() != 4 || cols(x) != 3 || x.numel() == 0 || !x.is_contiguous() ||
      !grad_enabled() || x.device().type() == "CPU" || !runtime::fuses(y.device(), y.dtype())) {
    return false;
  }
  const auto source = std::make_shared<const ScaledBytes>(internal_view(x), kernels::Affine{scale, shift});
  const auto write = [source](const Tensor& out) {
    const Op op("affine", out.device());
    compute(out, source->scaling, source->bytes);
  };
  DeferredWrite::defer(y, {&x, 1}, write, source);
  return true;
}

UnfinishedGradient::UnfinishedGradient(std::shared_ptr<const Normalization> of, Activation left)
    : norm(std::move(of)),
      x(norm->x.get()),
      sums(allocate(x.device(), {2, cols(x)}, DType::kFloat32)),
      activation(left) {}

kernels::NormGradientOperands UnfinishedGradient::operands(const Tensor& dy) const {
  return {matrix(x), matrix(dy), norm->coefficients(), activation, data(sums), data(sums) + cols(x)};
}

void UnfinishedGradient::finish(const Target& dx, const Tensor& dy) const {
  runtime::launch(dy.device(),
                  kernels::NormDataGradient{{rows(dy), cols(dy)}, operands(dy), matrix(dx.tensor), dx.accumulate});
}

kernels::NormParameterGradient NormParameterTargets::kernel(const UnfinishedGradient& rest, const Tensor& dy) const {
  return {{rows(dy), cols(dy)},  rest.operands(dy),    rest.norm->batch_statistics,
          matrix(dgamma.tensor), matrix(dbeta.tensor), dgamma.accumulate,
          dbeta.accumulate};
}

bool is_in_vectors(const Tensor& x) {
  // This must not ask for the address through buffer(), which would run a deferred write.
  const TensorImpl& impl = x.impl();
  const auto address = reinterpret_cast<uintptr_t>(impl.storage->data()) + impl.offset * size_of(impl.dtype);
  const int64_t pitch = footprint(x).pitch / static_cast<int64_t>(size_of(impl.dtype));
  return address % kernels::kFusedAlignment == 0 && cols(x) % kernels::kFusedChannels == 0 && pitch > 0 &&
         pitch % kernels::kFusedChannels == 0 && pitch <= INT32_MAX;
}

}  // namespace berth

#include "core/ops/nn/fusion.h"

namespace berth {

kernels::NormCoefficients norm_coefficients(const Tensor& table, int64_t first_channel) {
  float* first = data(table) + first_channel;
  const int64_t channels = cols(table);
  return {first, first + channels, first + 2 * channels, first + 3 * channels};
}

void Normalization::apply(const Tensor& y, const Tensor& residual, int64_t first_channel) const {
  const Tensor part = narrow(x.get(), -1, first_channel, cols(y));
  runtime::launch(
      y.device(),
      kernels::NormApply{
          {rows(y), cols(y)}, matrix(part), coefficients(first_channel), activation, matrix(residual), matrix(y)});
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

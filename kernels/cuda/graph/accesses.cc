#include "kernels/cuda/graph/accesses.h"

#include "kernels/cuda/lowering.h"
#include "kernels/shared/fused_conv.h"

namespace berth::kernels::cuda {
namespace {

constexpr Access::Kind kRead = Access::kRead;
constexpr Access::Kind kUpdate = Access::kUpdate;

Access::Kind writing(bool accumulate) { return accumulate ? kUpdate : Access::kOverwrite; }

// Each add() lists one kernel's operands. Absent ones are passed over.
class Lister {
 public:
  std::vector<Access> list;

  void add(const ConvForward& kernel) {
    input(kRead, kernel.shape, kernel.x);
    parameters(kernel.shape, kernel.weights, kernel.bias);
    output(Access::kOverwrite, kernel.shape, kernel.y);
  }

  void add(const ConvDataGradient& kernel) {
    output(kRead, kernel.shape, kernel.dy);
    parameters(kernel.shape, kernel.weights, nullptr);
    input(writing(kernel.accumulate), kernel.shape, kernel.dx);
  }

  void add(const ConvWeightGradient& kernel) {
    input(kRead, kernel.shape, kernel.x);
    output(kRead, kernel.shape, kernel.dy);
    floats(writing(kernel.accumulate), kernel.dweights, weight_count(kernel.shape));
  }

  void add(const FusedConvForward& kernel) {
    parts(kernel.shape, kernel.x);
    parameters(kernel.shape, kernel.weights, kernel.bias);
    output(Access::kOverwrite, kernel.shape, kernel.y);
    if (kernel.has_statistics()) statistics(kernel.statistics);
  }

  void add(const FusedConvBackward& kernel) {
    const ConvShape& shape = kernel.shape;
    parts(shape, kernel.x);
    parameters(shape, kernel.weights, nullptr);
    gradient_operands(kRead, kernel.output, int64_t{shape.batch} * shape.y.out * shape.x.out, shape.out_channels);
    input(writing(kernel.accumulate_dx), shape, kernel.dx);
    floats(Access::kOverwrite, kernel.weight_parts, kernel.part_count * weight_count(shape));
    if (!kernel.finishes_input_norm()) return;
    // Its gradient is `dx`, which the kernel does not read back.
    NormParameterGradient sums = kernel.input_norm;
    sums.in.dy = {};
    add(sums);
  }

  void add(const NormFromBatch& kernel) {
    matrix(kRead, kernel.x, kernel.rows, kernel.cols);
    statistics(kernel);
  }

  void add(const NormApply& kernel) {
    for (const Matrix& each : {kernel.x, kernel.residual}) matrix(kRead, each, kernel.rows, kernel.cols);
    coefficients(kRead, kernel.coefficients, kernel.cols);
    matrix(Access::kOverwrite, kernel.y, kernel.rows, kernel.cols);
  }

  void add(const NormSum& kernel) {
    add(static_cast<const NormApply&>(kernel));
    coefficients(kRead, kernel.residual_coefficients, kernel.cols);
    matrix(Access::kOverwrite, kernel.copy, kernel.rows, kernel.cols);
  }

  void add(const NormParameterGradient& kernel) {
    gradient_operands(kUpdate, kernel.in, kernel.rows, kernel.cols);
    for (const Matrix& each : {kernel.dgamma, kernel.dbeta}) matrix(kUpdate, each, 1, kernel.cols);
  }

  void add(const NormResultGradient& kernel) {
    add(static_cast<const NormParameterGradient&>(kernel));
    matrix(kRead, kernel.other, kernel.rows, kernel.cols);
    matrix(Access::kOverwrite, kernel.out, kernel.rows, kernel.cols);
  }

  void add(const NormDataGradient& kernel) {
    gradient_operands(kRead, kernel.in, kernel.rows, kernel.cols);
    matrix(writing(kernel.accumulate), kernel.dx, kernel.rows, kernel.cols);
  }

  void add(const SumRows& kernel) {
    matrix(kRead, kernel.x, kernel.rows, kernel.cols);
    matrix(kUpdate, {kernel.out}, 1, kernel.cols);
  }

  void add(const AddParts& kernel) {
    for (const AddParts::Sum& sum : kernel.sums) {
      floats(kRead, sum.parts, sum.count * sum.size);
      floats(kUpdate, sum.out, sum.size);
    }
  }

 private:
  void matrix(Access::Kind kind, const Matrix& values, int64_t rows, int64_t cols) {
    if (values.buffer.data == nullptr || rows == 0 || cols == 0) return;
    if (kind == Access::kOverwrite && rows > 1 && values.pitch != cols) kind = kUpdate;
    const auto size = static_cast<int64_t>(size_of(values.buffer.dtype));
    const int64_t last_row = (rows - 1) * values.pitch * size;
    list.push_back({kind, static_cast<std::byte*>(values.buffer.data) + std::min<int64_t>(last_row, 0),
                    static_cast<size_t>(std::abs(last_row) + cols * size)});
  }

  void floats(Access::Kind kind, const float* values, int64_t count) {
    matrix(kind, {{const_cast<float*>(values), DType::kFloat32}}, 1, count);
  }

  void input(Access::Kind kind, const ConvShape& shape, const Matrix& x, int channels = 0) {
    matrix(kind, x, int64_t{shape.batch} * shape.y.in * shape.x.in, channels > 0 ? channels : shape.in_channels);
  }

  void output(Access::Kind kind, const ConvShape& shape, const Matrix& y) {
    matrix(kind, y, int64_t{shape.batch} * shape.y.out * shape.x.out, shape.out_channels);
  }

  void parameters(const ConvShape& shape, Buffer weights, const float* bias) {
    matrix(kRead, {weights}, 1, weight_count(shape));
    floats(kRead, bias, shape.out_channels);
  }

  void coefficients(Access::Kind kind, const NormCoefficients& fixed, int64_t channels) {
    for (const float* each : {fixed.mean, fixed.inverse_deviation, fixed.scale, fixed.beta})
      floats(kind, each, channels);
  }

  void parts(const ConvShape& shape, const ConvInput& x) {
    for (int i = 0; i < x.count; ++i) {
      input(kRead, shape, x.parts[i].values, x.parts[i].channels);
      coefficients(kRead, x.parts[i].norm, x.parts[i].channels);
    }
  }

  void statistics(const NormFromBatch& kernel) {
    const NormParameters& given = kernel.parameters;
    for (const float* each : {given.gamma, given.beta}) floats(kRead, each, kernel.cols);
    for (const float* each : {given.mean, given.variance, kernel.mean_backup, kernel.variance_backup}) {
      floats(kUpdate, each, kernel.cols);
    }
    coefficients(kUpdate, given.out, kernel.cols);
  }

  // `sums` is what the kernel does to the offsets and slopes.
  void gradient_operands(Access::Kind sums, const NormGradientOperands& in, int64_t rows, int64_t cols) {
    for (const Matrix& each : {in.x, in.dy}) matrix(kRead, each, rows, cols);
    coefficients(kRead, in.coefficients, cols);
    for (const float* each : {in.offset, in.slope}) floats(sums, each, cols);
  }
};

template <class... K>
std::optional<std::vector<Access>> list_if_among(const Kernel& kernel) {
  Lister lister;
  const auto add = [&](const auto* arguments) {
    if (arguments != nullptr) lister.add(*arguments);
    return arguments != nullptr;
  };
  if (!(add(kernel.get_if<K>()) || ...)) return std::nullopt;
  return std::move(lister.list);
}

}  // namespace

bool Access::overlaps(const Access& other) const {
  const auto own_begin = reinterpret_cast<uintptr_t>(data);
  const auto other_begin = reinterpret_cast<uintptr_t>(other.data);
  return own_begin < other_begin + other.bytes && other_begin < own_begin + bytes;
}

std::optional<std::vector<Access>> accesses_of(const Kernel& kernel) {
  return list_if_among<ConvForward, ConvDataGradient, ConvWeightGradient, FusedConvForward, FusedConvBackward,
                       NormFromBatch, NormApply, NormSum, NormParameterGradient, NormResultGradient, NormDataGradient,
                       SumRows, AddParts>(kernel);
}

}  // namespace berth::kernels::cuda

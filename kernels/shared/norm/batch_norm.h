// y = activation(gamma * (x - mean) / sqrt(variance + epsilon) + beta) + residual, with a row for each pixel.
#pragma once

#include "kernels/shared/elementwise/fused_activations.h"
#include "kernels/shared/kernel.h"
#include "kernels/shared/operands.h"

namespace berth::kernels {

// What the forward pass fixes for each channel. With x, it is all that is needed to recompute y or take its gradient.
struct NormCoefficients {
  float* mean = nullptr;
  float* inverse_deviation = nullptr;
  float* scale = nullptr;  // gamma * inverse_deviation
  float* beta = nullptr;
};

// The operands of the kernels that use those coefficients, at one element.
template <class L, class Element>
struct NormElement {
  enum Input { kX, kOther };
  enum Constant { kMean, kScale, kBeta, kOffset, kSlope };

  const Element& element;
  L centered;

  BERTH_KERNEL explicit NormElement(const Element& at) : element(at), centered(at.input(kX) - at.constant(kMean)) {}

  BERTH_KERNEL L before_activation() const { return centered * element.constant(kScale) + element.constant(kBeta); }
  // The other input is dy.
  BERTH_KERNEL L through(Activation activation) const {
    return element.input(kOther) * activation_derivative(activation, before_activation());
  }
};

struct NormParameters {
  const float* gamma = nullptr;
  const float* beta = nullptr;
  float* mean = nullptr;  // Running statistics.
  float* variance = nullptr;
  float epsilon = 0;
  NormCoefficients out;

  BERTH_KERNEL void fix(int64_t col, float own_gamma, float own_beta, float mean_used, float variance_used) const {
    const float inverse = 1.0F / sqrt(variance_used + epsilon);
    out.mean[col] = mean_used;
    out.inverse_deviation[col] = inverse;
    out.scale[col] = own_gamma * inverse;
    out.beta[col] = own_beta;
  }
};

// Coefficients from the running statistics.
struct NormFromRunning : IndexedKernel {
  NormParameters parameters;

  template <class L>
  BERTH_KERNEL void run(int64_t col) const {
    parameters.fix(col, parameters.gamma[col], parameters.beta[col], parameters.mean[col], parameters.variance[col]);
  }
};

// Moves one channel of a running statistic from `old` toward the batch's value. `backup` is optional, and keeps the
// value from before the first such move.
BERTH_KERNEL void move_statistic(float* running, float* backup, int64_t col, float old, float batch, float momentum) {
  if (backup != nullptr && backup[col] == kNoBackup) backup[col] = old;
  running[col] = old + momentum * (batch - old);
}

// Coefficients from the batch. With a momentum, it also moves the running statistics, so it must run once only.
struct NormFromBatch : ReduceKernel {
  static constexpr int kSums = 2;
  Matrix x;
  NormParameters parameters;
  float momentum = 0;
  float* mean_backup = nullptr;
  float* variance_backup = nullptr;

  // Summing distances from one sample keeps the variance accurate when the mean is large.
  BERTH_KERNEL int64_t pivot_row() const { return rows / 3; }
  BERTH_KERNEL Operands<1, 1> sweep() const { return {{&x}, {{x, pivot_row()}}}; }

  template <class L>
  BERTH_KERNEL void terms(int64_t row, int64_t col, L (&result)[kSums]) const {
    terms_of_operands(*this, row, col, result);
  }
  template <class L, class Element>
  BERTH_KERNEL void terms_at(const Element& element, L (&result)[kSums]) const {
    result[0] = element.input(0) - element.constant(0);
    result[1] = result[0] * result[0];
  }
  // Loads come first, since a GPU would otherwise wait for each in turn.
  BERTH_KERNEL void finish(int64_t col, const float (&sums)[kSums]) const {
    const float gamma = parameters.gamma[col];
    const float beta = parameters.beta[col];
    const float old_mean = momentum > 0 ? parameters.mean[col] : 0;
    const float old_variance = momentum > 0 ? parameters.variance[col] : 0;
    const auto n = static_cast<float>(rows);
    const float offset = sums[0] / n;
    const float mean = load<float>(x, pivot_row(), col) + offset;
    const float variance = max(sums[1] / n - offset * offset, 0.0F);
    parameters.fix(col, gamma, beta, mean, variance);
    if (momentum == 0) return;
    const float unbiased = rows > 1 ? variance * n / (n - 1) : old_variance;
    move_statistic(parameters.mean, mean_backup, col, old_mean, mean, momentum);
    move_statistic(parameters.variance, variance_backup, col, old_variance, unbiased, momentum);
  }
};

// `residual` is optional, and may be `y` itself.
struct NormApply : MapKernel {
  Matrix x;
  NormCoefficients coefficients;
  Activation activation = Activation::kNone;
  Matrix residual;
  Matrix y;

  BERTH_KERNEL bool repeatable() const { return y.buffer.data != residual.buffer.data; }
  BERTH_KERNEL Operands<2, 3> sweep() const {
    return {{&x, &residual}, {coefficients.mean, coefficients.scale, coefficients.beta}, &y};
  }

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    map_operands<L>(*this, row, col);
  }
  template <class L, class Element>
  BERTH_KERNEL L value_at(const Element& element) const {
    const NormElement<L, Element> at(element);
    const L value = activate(activation, at.before_activation());
    return residual.buffer.data != nullptr ? value + element.input(at.kOther) : value;
  }
};

// NormApply for training, with what saves a pass over memory there. Each addition is optional.
struct NormSum : NormApply {
  // The residual is a batch norm's input, which gets these coefficients and this activation first. If it is not, the
  // coefficients are only loaded, and must be present all the same.
  bool normalizes_residual = false;
  NormCoefficients residual_coefficients;
  Activation residual_activation = Activation::kNone;
  Activation outer = Activation::kNone;  // Of the sum.
  Matrix copy;                           // A second place for the result, packed and aligned.

  BERTH_KERNEL Operands<2, 6> sweep() const {
    const NormCoefficients& other = residual_coefficients;
    return {{&x, &residual},
            {coefficients.mean, coefficients.scale, coefficients.beta, other.mean, other.scale, other.beta},
            &y};
  }

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const auto operands = sweep();
    const L value = value_at<L>(ElementInMemory<L, decltype(operands)>{operands, row, col});
    store(y, row, col, value);
    if (copy.buffer.data != nullptr) store(copy, row, col, value);
  }
  template <class L, class Element>
  BERTH_KERNEL L value_at(const Element& element) const {
    const L own = activate(activation, NormElement<L, Element>(element).before_activation());
    if (residual.buffer.data == nullptr) return own;
    L added = element.input(1);
    if (normalizes_residual) {
      added = activate(residual_activation, (added - element.constant(3)) * element.constant(4) + element.constant(5));
    }
    return activate(outer, own + added);
  }
};

// What both passes of the gradient read. The first fills `offset` and `slope` for the second.
struct NormGradientOperands {
  Matrix x;
  Matrix dy;
  NormCoefficients coefficients;
  Activation activation = Activation::kNone;
  float* offset = nullptr;
  float* slope = nullptr;
};

// `dgamma` and `dbeta` are optional.
struct NormParameterGradient : ReduceKernel {
  static constexpr int kSums = 2;
  NormGradientOperands in;
  bool batch_statistics = true;
  Matrix dgamma;
  Matrix dbeta;
  bool accumulate_gamma = false;
  bool accumulate_beta = false;

  BERTH_KERNEL Operands<2, 3> sweep() const {
    return {{&in.x, &in.dy}, {in.coefficients.mean, in.coefficients.scale, in.coefficients.beta}};
  }

  template <class L>
  BERTH_KERNEL void terms(int64_t row, int64_t col, L (&result)[kSums]) const {
    terms_of_operands(*this, row, col, result);
  }
  template <class L, class Element>
  BERTH_KERNEL void terms_at(const Element& element, L (&result)[kSums]) const {
    const NormElement<L, Element> at(element);
    result[0] = at.through(in.activation);
    result[1] = result[0] * at.centered;
  }
  BERTH_KERNEL void finish(int64_t col, const float (&sums)[kSums]) const {
    const float inverse = in.coefficients.inverse_deviation[col];
    if (dbeta.buffer.data != nullptr) store(dbeta, 0, col, sums[0], accumulate_beta);
    if (dgamma.buffer.data != nullptr) store(dgamma, 0, col, sums[1] * inverse, accumulate_gamma);
    const float share = batch_statistics ? 1.0F / static_cast<float>(rows) : 0.0F;
    in.offset[col] = sums[0] * share;
    in.slope[col] = sums[1] * inverse * inverse * share;
  }
};

// NormParameterGradient for a result whose gradient has one step to go, which this takes and stores in `out`. With an
// `outer` activation, `other` is the result, from which ReLU's derivative follows. Otherwise it is a second term of the
// gradient. `out` may be `in.dy` itself.
struct NormResultGradient : NormParameterGradient {
  Matrix other;
  Activation outer = Activation::kNone;
  Matrix out;

  BERTH_KERNEL Operands<3, 3> sweep() const {
    return {{&in.x, &in.dy, &other}, {in.coefficients.mean, in.coefficients.scale, in.coefficients.beta}, &out};
  }

  template <class L>
  BERTH_KERNEL void terms(int64_t row, int64_t col, L (&result)[kSums]) const {
    const auto operands = sweep();
    store(out, row, col, value_and_terms_at(ElementInMemory<L, decltype(operands)>{operands, row, col}, result));
  }
  template <class L, class Element>
  BERTH_KERNEL L value_and_terms_at(const Element& element, L (&result)[kSums]) const {
    const NormElement<L, Element> at(element);
    const L dy = outer == Activation::kNone ? element.input(1) + element.input(2)
                                            : element.input(1) * activation_derivative(outer, element.input(2));
    result[0] = dy * activation_derivative(in.activation, at.before_activation());
    result[1] = result[0] * at.centered;
    return dy;
  }
};

// `dx` may be `dy` itself.
struct NormDataGradient : MapKernel {
  NormGradientOperands in;
  Matrix dx;
  bool accumulate = false;

  BERTH_KERNEL Operands<2, 5> sweep() const {
    const NormCoefficients& fixed = in.coefficients;
    return {{&in.x, &in.dy}, {fixed.mean, fixed.scale, fixed.beta, in.offset, in.slope}, &dx, accumulate};
  }

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    map_operands<L>(*this, row, col);
  }
  template <class L, class Element>
  BERTH_KERNEL L value_at(const Element& element) const {
    const NormElement<L, Element> at(element);
    const L inner = at.through(in.activation) - element.constant(at.kOffset);
    return (inner - at.centered * element.constant(at.kSlope)) * element.constant(at.kScale);
  }
};

BERTH_KERNEL_FAMILY(BatchNormKernels, NormFromRunning, NormFromBatch, NormApply, NormParameterGradient,
                    NormDataGradient, NormSum, NormResultGradient);

}  // namespace berth::kernels

// Functions of one argument, each with its derivative.
#pragma once

#include "berth/kernels/lane.h"

namespace berth {

// What a fused op applies to its result.
enum class Activation : uint8_t { kNone, kRelu, kRelu6, kSilu };

namespace kernels {

struct Relu {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return max(x, L(0.0F));
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return if_greater(x, L(0.0F), L(1.0F), L(0.0F));
  }
};

struct Relu6 {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return min(Relu::value(x), L(6.0F));
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return if_greater(L(6.0F), x, Relu::derivative(x), L(0.0F));
  }
};

struct Sigmoid {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return L(1.0F) / (L(1.0F) + exp(-x));
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    const L s = value(x);
    return s * (L(1.0F) - s);
  }
};

struct Silu {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return x / (L(1.0F) + exp(-x));
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    const L s = Sigmoid::value(x);
    return s * (L(1.0F) + x * (L(1.0F) - s));
  }
};

// log(1 + exp(x)): the binary cross-entropy of a logit whose target is zero.
struct Softplus {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return Relu::value(x) + log1p(exp(-abs(x)));
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return Sigmoid::value(x);
  }
};

template <class L>
BERTH_KERNEL L activate(Activation activation, L x) {
  if (activation == Activation::kSilu) return Silu::value(x);
  if (activation == Activation::kRelu) return Relu::value(x);
  return activation == Activation::kRelu6 ? Relu6::value(x) : x;
}

template <class L>
BERTH_KERNEL L activation_derivative(Activation activation, L x) {
  if (activation == Activation::kSilu) return Silu::derivative(x);
  if (activation == Activation::kRelu) return Relu::derivative(x);
  return activation == Activation::kRelu6 ? Relu6::derivative(x) : L(1.0F);
}

}  // namespace kernels
}  // namespace berth

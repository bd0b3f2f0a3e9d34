// Functions of one argument, each with its derivative. unary.h lists them for the back ends.
#pragma once

#include "kernels/shared/elementwise/approximate.h"
#include "kernels/shared/elementwise/fused_activations.h"

namespace berth::kernels {

struct Sigmoid {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return sigmoid(x);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    const L s = value(x);
    return s * (L(1.0F) - s);
  }
};

struct Softplus {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return softplus(x);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return sigmoid(x);
  }
};

struct LeakyRelu {
  float slope = 0;
  template <class L>
  BERTH_KERNEL L value(L x) const {
    return x * derivative(x);
  }
  template <class L>
  BERTH_KERNEL L derivative(L x) const {
    return if_greater(x, L(0.0F), L(1.0F), L(slope));
  }
};

struct Clamp {
  float low = 0;
  float high = 0;
  template <class L>
  BERTH_KERNEL L value(L x) const {
    return min(max(x, L(low)), L(high));
  }
  template <class L>
  BERTH_KERNEL L derivative(L x) const {
    return if_equal(value(x), x, L(1.0F), L(0.0F));
  }
};

struct HardSigmoid {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return Relu6::value(x + L(3.0F)) * L(1.0F / 6);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return if_greater(L(3.0F), abs(x), L(1.0F / 6), L(0.0F));
  }
};

struct HardSwish {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return x * HardSigmoid::value(x);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return HardSigmoid::value(x) + x * HardSigmoid::derivative(x);
  }
};

struct Abs {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return abs(x);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return Relu::derivative(x) - Relu::derivative(-x);
  }
};

struct Tanh {
  // Near zero the quotient would cancel, so the Taylor series takes over.
  template <class L>
  static BERTH_KERNEL L value(L x) {
    const L s = x * x;
    const L series = x + x * s * (L(-1.0F / 3) + s * (L(2.0F / 15) + s * (L(-17.0F / 315) + s * L(62.0F / 2835))));
    const L e = exp(min(x, L(20.0F)) * L(2.0F));
    return if_greater(s, L(0.0625F), (e - L(1.0F)) / (e + L(1.0F)), series);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    const L t = value(x);
    return L(1.0F) - t * t;
  }
};

struct Elu {
  float alpha = 1;
  // By way of tanh, exp(x) - 1 keeps its digits near zero.
  template <class L>
  BERTH_KERNEL L value(L x) const {
    const L t = Tanh::value(x * L(0.5F));
    return if_greater(x, L(0.0F), x, L(2 * alpha) * t / (L(1.0F) - t));
  }
  template <class L>
  BERTH_KERNEL L derivative(L x) const {
    return if_greater(x, L(0.0F), L(1.0F), L(alpha) * exp(x));
  }
};

// x times the normal distribution's share below x.
struct Gelu {
  template <class L>
  static BERTH_KERNEL L bell(L x) {
    return approximate_exp(x * x * L(-0.5F));
  }
  // Formula 7.1.26 of Abramowitz and Stegun's handbook, which is good to 1e-7.
  template <class L>
  static BERTH_KERNEL L share_below(L x, L bell_at_x) {
    const L t = approximate_reciprocal(L(1.0F) + abs(x) * L(0.2316419F));
    const L upper = L(0.710706871F) + t * (L(-0.726576013F) + t * L(0.530702714F));
    const L tail = t * (L(0.127414796F) + t * (L(-0.142248368F) + t * upper)) * bell_at_x;
    return if_greater(x, L(0.0F), L(1.0F) - tail, tail);
  }
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return x * share_below(x, bell(x));
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    const L height = bell(x);
    return share_below(x, height) + x * height * L(0.39894228F);
  }
};

// The approximation with tanh, as (1 + tanh(u)) / 2 = sigmoid(2 u).
struct TanhGelu {
  static constexpr float kLinear = 1.59576912F;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = kLinear * 0.044715F;

  template <class L>
  static BERTH_KERNEL L gate(L x) {
    return sigmoid(x * (L(kLinear) + x * x * L(kCubic)));
  }
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return x * gate(x);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    const L s = gate(x);
    return s + s * (L(1.0F) - s) * x * (L(kLinear) + x * x * L(3 * kCubic));
  }
};

struct Exp {
  // A lane's own exp may saturate. Its square overflows and underflows where exp should.
  template <class L>
  static BERTH_KERNEL L value(L x) {
    const L root = exp(x * L(0.5F));
    return root * root;
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return value(x);
  }
};

struct Log {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return log(x);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return L(1.0F) / x;
  }
};

struct Power {
  float exponent = 1;

  // Whole and half exponents are products, which are faster and take a negative base.
  template <class L>
  BERTH_KERNEL L value(L x) const {
    const float halves = abs(2 * exponent);
    const int whole_halves = halves < 0x1p30F ? static_cast<int>(halves) : 0;
    if (static_cast<float>(whole_halves) != halves) return Exp::value(log(x) * L(exponent));
    L product = whole_halves % 2 == 1 ? sqrt(x) : L(1.0F);
    for (int bits = whole_halves / 2; bits > 0; bits /= 2, x = x * x) {
      if (bits % 2 == 1) product = product * x;
    }
    return exponent < 0 ? L(1.0F) / product : product;
  }
  template <class L>
  BERTH_KERNEL L derivative(L x) const {
    return exponent == 0 ? L(0.0F) : Power{exponent - 1}.value(x) * L(exponent);
  }
};

}  // namespace berth::kernels

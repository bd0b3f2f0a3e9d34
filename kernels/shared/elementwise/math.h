// Functions of <cmath> for lanes, each with its derivative. They have kernels apart from the activations', which their
// code would slow down.
#pragma once

#include "kernels/shared/elementwise/activations.h"
#include "kernels/shared/elementwise/unary.h"

namespace berth::kernels {

inline constexpr float kPi = 3.14159265F;

// first + x * (second + x * (...))
template <class L, class... Others>
BERTH_KERNEL L polynomial([[maybe_unused]] L x, float first, Others... others) {
  if constexpr (sizeof...(Others) == 0) {
    return L(first);
  } else {
    return polynomial(x, others...) * x + L(first);
  }
}

// A lane type may have faster ones of its own. A half goes to the even neighbour.
template <class L>
BERTH_KERNEL L round_nearest(L x) {
  float lanes[kWidth<L>];
  store(lanes, 0, x);
  return generate<L>([&lanes](int i) { return ::rintf(lanes[i]); });
}

template <class L>
BERTH_KERNEL L round_down(L x) {
  const L nearest = round_nearest(x);
  return if_greater(nearest, x, nearest - L(1.0F), nearest);
}

// Makes `magnitude` negative where x is, and for a zero x gives that zero.
template <class L>
BERTH_KERNEL L with_sign_of(L x, L magnitude) {
  return if_greater(x, L(0.0F), magnitude, if_greater(L(0.0F), x, -magnitude, x));
}

// The functions whose graph is steps.
struct Rounding {
  enum Kind : int { kFloor, kCeil, kRound, kTrunc, kSign };
  Kind kind = kFloor;

  template <class L>
  BERTH_KERNEL L value(L x) const {
    if (kind == kFloor) return round_down(x);
    if (kind == kRound) return round_nearest(x);
    if (kind == kSign) return if_greater(x, L(0.0F), L(1.0F), if_greater(L(0.0F), x, L(-1.0F), L(0.0F)));
    return kind == kCeil ? -round_down(-x) : with_sign_of(x, round_down(abs(x)));
  }
  template <class L>
  static BERTH_KERNEL L derivative(L /*x*/) {
    return L(0.0F);
  }
};

// sin(x), or cos(x).
struct Sine {
  bool cosine = false;

  // Up to here, the count of quarter turns times each part of pi / 2 is exact.
  static constexpr float kMaxReduced = 32768;

  template <class L>
  static BERTH_KERNEL L near_zero(L x, bool of_cosine) {
    const L turns = round_nearest(x * L(2 / kPi));
    L r = x;
    r = r - turns * L(0x1.92p0F);
    r = r - turns * L(0x1.fbp-12F);
    r = r - turns * L(0x1.51p-22F);
    r = r - turns * L(6.0770944e-11F);
    const L s = r * r;
    const L odd = r + r * s * polynomial(s, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880);
    const L even = polynomial(s, 1.0F, -0.5F, 1.0F / 24, -1.0F / 720, 1.0F / 40320);
    // The quadrant is -1, 0, 1 or 2.
    const L quarters = turns + L(of_cosine ? 1.0F : 0.0F);
    const L quadrant = quarters - L(4.0F) * round_nearest(quarters * L(0.25F) - L(0.125F));
    const L size = if_equal(abs(quadrant), L(1.0F), even, odd);
    return if_greater(abs(quadrant - L(0.5F)), L(1.0F), -size, size);
  }
  // The C library takes the rare larger arguments.
  template <class L>
  static BERTH_KERNEL L evaluate(L x, bool of_cosine) {
    const L result = near_zero(x, of_cosine);
    float lanes[kWidth<L>];
    store(lanes, 0, x);
    int far = 0;
    for (int i = 0; i < kWidth<L>; ++i) far |= ::fabsf(lanes[i]) > kMaxReduced ? 1 : 0;
    if (far == 0) return result;
    BERTH_KEEP_LOOP for (int i = 0; i < kWidth<L>; ++i) lanes[i] = of_cosine ? ::cosf(lanes[i]) : ::sinf(lanes[i]);
    return if_greater(abs(x), L(kMaxReduced), generate<L>([&lanes](int i) { return lanes[i]; }), result);
  }
  template <class L>
  BERTH_KERNEL L value(L x) const {
    return evaluate(x, cosine);
  }
  template <class L>
  BERTH_KERNEL L derivative(L x) const {
    return evaluate(x, !cosine) * L(cosine ? -1.0F : 1.0F);
  }
};

struct Atan {
  // Of x >= 0. It takes off an eighth or a quarter of a turn, which leaves a tangent small enough for the Taylor
  // series.
  template <class L>
  static BERTH_KERNEL L of_positive(L x) {
    const auto by_range = [x](L low, L middle, L high) {
      return if_greater(x, L(2.41421356F), high, if_greater(x, L(0.41421356F), middle, low));
    };
    const L t = by_range(x, x - L(1.0F), L(-1.0F)) / by_range(L(1.0F), x + L(1.0F), x);
    const L s = t * t;
    const L series = polynomial(s, -1.0F / 3, 1.0F / 5, -1.0F / 7, 1.0F / 9, -1.0F / 11, 1.0F / 13, -1.0F / 15);
    return by_range(L(0.0F), L(kPi / 4), L(kPi / 2)) + (t + t * s * series);
  }
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return with_sign_of(x, of_positive(abs(x)));
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return L(1.0F) / (L(1.0F) + x * x);
  }
};

struct Erf {
  // Near zero the difference would cancel, so the Taylor series takes over.
  template <class L>
  static BERTH_KERNEL L value(L x) {
    const L s = x * x;
    const L series =
        polynomial(s, 1.0F, -1.0F / 3, 1.0F / 10, -1.0F / 42, 1.0F / 216, -1.0F / 1320, 1.0F / 9360, -1.0F / 75600);
    const L size = abs(x);
    const L t = L(1.0F) / (L(1.0F) + size * L(0.3275911F));
    // Formula 7.1.26 of Abramowitz and Stegun's handbook.
    const L tail = t * polynomial(t, 0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F, 1.061405429F) * exp(-s);
    return if_greater(size, L(0.75F), with_sign_of(x, L(1.0F) - tail), x * L(1.12837917F) * series);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return Exp::value(-x * x) * L(1.12837917F);
  }
};

struct Log1p {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    return log1p(x);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return L(1.0F) / (L(1.0F) + x);
  }
};

struct Expm1 {
  template <class L>
  static BERTH_KERNEL L value(L x) {
    const L series = polynomial(x, 0.5F, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040, 1.0F / 40320);
    return if_greater(abs(x), L(0.5F), Exp::value(x) - L(1.0F), x + x * x * series);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L x) {
    return Exp::value(x);
  }
};

// The next two are functions of two arguments, in the form of those in losses.h.
struct Atan2 {
  template <class L>
  static BERTH_KERNEL L value(L y, L x) {
    const L high = abs(y);
    const L wide = abs(x);
    const L angle =
        Atan::of_positive(if_equal(high, wide, min(high * L(0x1p127F) * L(0x1p127F), L(1.0F)), high / wide));
    // The reciprocal tells the sign of a zero.
    const auto if_negative = [](L value, L then, L otherwise) {
      return if_greater(L(0.0F), value + L(1.0F) / value, then, otherwise);
    };
    const L turned = if_negative(x, L(kPi) - angle, angle);
    return if_negative(y, -turned, turned);
  }
  template <class L>
  static BERTH_KERNEL L derivative(L y, L x, bool by_second) {
    const L squared = x * x + y * y;
    return if_equal(squared, L(0.0F), squared, (by_second ? -y : x) / squared);
  }
};

// Of a logarithm of a probability, and a target.
struct KlDivergence {
  bool log_target = false;

  template <class L>
  BERTH_KERNEL L value(L x, L t) const {
    const L weight = log_target ? Exp::value(t) : t;
    return if_equal(weight, L(0.0F), weight, weight * ((log_target ? t : log(t)) - x));
  }
  template <class L>
  BERTH_KERNEL L derivative(L x, L t, bool by_target) const {
    const L weight = log_target ? Exp::value(t) : t;
    if (!by_target) return -weight;
    return if_equal(weight, L(0.0F), weight, log_target ? weight * (t - x + L(1.0F)) : log(t) - x + L(1.0F));
  }
};

// The parts of logsumexp. Each takes the largest value last, which counts as zero if it is infinite.
struct ShiftedExp {
  static constexpr int kInputs = 2;
  bool inverse = false;  // Then it is the logarithm, shifted back.
  template <class L>
  BERTH_KERNEL L operator()(const L* in) const {
    const L shift = if_equal(abs(in[1]), L(INFINITY), L(0.0F), in[1]);
    return inverse ? log(in[0]) + shift : Exp::value(in[0] - shift);
  }
};

// Takes the result's gradient over the sum of the shifted exponentials, and then ShiftedExp's inputs.
struct LogSumExpGradient {
  static constexpr int kInputs = 3;
  template <class L>
  BERTH_KERNEL L operator()(const L* in) const {
    return in[0] * ShiftedExp()(in + 1);
  }
};

template <template <class> class Part, class... Others>
using MathFunctions = OneOf<Others..., Part<Rounding>, Part<Sine>, Part<Atan>, Part<Erf>, Part<Log1p>, Part<Expm1>>;

// These have names of their own, which the profiler shows.
struct UnaryMath : MathFunctions<Value> {
  using OneOf::OneOf;
};
struct BinaryMath : MathFunctions<Gradient, ShiftedExp, LossValue<Atan2>, LossValue<KlDivergence>> {
  using OneOf::OneOf;
};
struct TernaryMath : OneOf<LogSumExpGradient, LossGradient<Atan2>, LossGradient<KlDivergence>> {
  using OneOf::OneOf;
};

template <>
struct GroupOf<LossValue<KlDivergence>> {
  using Type = BinaryMath;
};
template <>
struct GroupOf<LossGradient<KlDivergence>> {
  using Type = TernaryMath;
};

BERTH_KERNEL_FAMILY(MathKernels, Elementwise<UnaryMath>, Elementwise<BinaryMath>, Elementwise<TernaryMath>);

}  // namespace berth::kernels

// Functions that a GPU takes from its special-function unit, since the exact ones cost more time than it needs to read
// and write 16-bit values. Elsewhere they are the lane's own.
#pragma once

#include "kernels/shared/lane.h"

namespace berth::kernels {

#ifdef __CUDA_ARCH__
template <class L, class Function>
BERTH_KERNEL L on_each_lane(L x, const Function& function) {
  if constexpr (kWidth<L> == 1) {
    return function(x);
  } else {
    return generate<L>([&](int i) { return function(x.lane[i]); });
  }
}
#endif

// On a GPU its relative error is under 3e-7 + 1e-7 |x|, and it is zero below x = -87.3.
template <class L>
BERTH_KERNEL L approximate_exp(L x) {
#ifdef __CUDA_ARCH__
  return on_each_lane(x, [](float value) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * 1.44269504F));
    return value;
  });
#else
  return exp(x);
#endif
}

// On a GPU it is within one unit in the last place.
template <class L>
BERTH_KERNEL L approximate_reciprocal(L x) {
#ifdef __CUDA_ARCH__
  return on_each_lane(x, [](float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  });
#else
  return L(1.0F) / x;
#endif
}

}  // namespace berth::kernels

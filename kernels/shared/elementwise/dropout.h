// Dropout with no stored mask. An element's fate is a hash of its position and of a key, and keys are drawn on the
// device from a seed and a count of draws. So the gradient, and a replayed step, need nothing from the host.
#pragma once

#include "kernels/shared/kernel.h"

namespace berth::kernels {

// The last step of SplitMix64.
BERTH_KERNEL uint64_t scramble(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// The last step of MurmurHash3, which SIMD lanes can take.
BERTH_KERNEL uint32_t scramble(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

inline constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;

// `state` is a seed and the count, each as two digits of 24 bits, which floats hold exactly.
struct DrawKey : IndexedKernel {
  float* state = nullptr;
  uint64_t* key = nullptr;

  BERTH_KERNEL uint64_t number(int first) const {
    const auto digit = [](float value) { return static_cast<uint64_t>(min(max(0.0F, value), 0x1p24F - 1)); };
    return digit(state[first]) | digit(state[first + 1]) << 24;
  }

  template <class L>
  BERTH_KERNEL void run(int64_t /*index*/) const {
    const uint64_t draws = number(2) + 1;
    *key = scramble(scramble(number(0)) + draws * kGoldenRatio);
    state[2] = static_cast<float>(draws % kMaxCounted);
    state[3] = static_cast<float>(draws / kMaxCounted % kMaxCounted);
  }
};

// One packed row. `y` may be `x` itself.
struct Dropout : MapKernel {
  Buffer x;
  Buffer y;
  float probability = 0;
  const uint64_t* key = nullptr;
  uint64_t stream = 0;  // Tells apart the launches that share a key.
  bool accumulate = false;

  BERTH_KERNEL uint64_t locate(int64_t /*row*/) const { return scramble(*key + stream * kGoldenRatio); }

  // What the elements from `col` on are multiplied by.
  template <class L>
  BERTH_KERNEL L factors(uint64_t secret, int64_t col) const {
    const auto first = static_cast<uint32_t>(col);
    const auto low = static_cast<uint32_t>(secret);
    const auto high = static_cast<uint32_t>((secret >> 32) + (col >> 32) * kGoldenRatio);
    const L draw = generate<L>([&](int i) {
      return static_cast<float>(static_cast<int32_t>(scramble(scramble((first + i) ^ low) ^ high) >> 8));
    });
    return if_greater(L(probability * 0x1p24F), draw, L(0.0F), L(1 / (1 - probability)));
  }

  template <class L>
  BERTH_KERNEL void map(uint64_t secret, int64_t col) const {
    store(Matrix{y}, 0, col, load<L>(x, col) * factors<L>(secret, col), accumulate);
  }
};

BERTH_KERNEL_FAMILY(DropoutKernels, DrawKey, Dropout);

}  // namespace berth::kernels

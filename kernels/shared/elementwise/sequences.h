// Kernels that make each element of one packed row from its position: progressions, and random numbers. The latter are
// SplitMix64's sequence, from a key that DrawKey has left on the device.
#pragma once

#include "kernels/shared/elementwise/dropout.h"
#include "kernels/shared/elementwise/math.h"
#include "kernels/shared/fault.h"

namespace berth::kernels {

BERTH_KERNEL uint64_t random_bits(uint64_t key, int64_t position) {
  return scramble(key + static_cast<uint64_t>(position) * kGoldenRatio);
}

// In (0, 1], with steps of 2^-31 near zero.
BERTH_KERNEL float above_zero(uint64_t bits) {
  return (static_cast<float>(static_cast<int32_t>(bits >> 33)) + 0.5F) * 0x1p-31F;
}

// In [0, 1), from other bits than above_zero() takes.
BERTH_KERNEL float below_one(uint64_t bits) {
  return static_cast<float>(static_cast<int32_t>(bits & 0xFFFFFF)) * 0x1p-24F;
}

// Each half counts from its own end, so that both ends are exact. There are under 2^31 columns.
struct Linspace : MapKernel {
  Buffer out;
  double first = 0;
  double last = 0;
  double step = 0;

  BERTH_KERNEL bool repeatable() const { return true; }

  template <class L>
  BERTH_KERNEL void map(int64_t /*row*/, int64_t col) const {
    const auto start = static_cast<int>(col);
    const auto end = static_cast<int>(cols - 1);
    store(out, col, generate<L>([&](int i) {
            const int at = start + i;
            const bool is_early = at <= end / 2;
            return static_cast<float>((is_early ? first : last) + step * (is_early ? at : at - end));
          }));
  }
};

// Int32 or int64: first + step * position, or with a key, first plus a random number below `step`.
struct IntegerSequence : MapKernel {
  static constexpr bool kGathers = true;

  Buffer out;
  uint64_t first = 0;
  uint64_t step = 0;
  const uint64_t* key = nullptr;

  BERTH_KERNEL bool repeatable() const { return true; }
  BERTH_KERNEL uint64_t locate(int64_t /*row*/) const { return key != nullptr ? *key : 0; }

  template <class L>
  BERTH_KERNEL void map(uint64_t secret, int64_t col) const {
    constexpr int kCount = kWidth<L>;
    uint64_t values[kCount];
    if (key == nullptr) {
      for (int i = 0; i < kCount; ++i) values[i] = first + step * static_cast<uint64_t>(col + i);
    } else {
      // The high half of the 128-bit product with the range.
      const uint64_t low = step & UINT32_MAX;
      const uint64_t high = step >> 32;
      for (int i = 0; i < kCount; ++i) {
        const uint64_t bits = random_bits(secret, col + i);
        const uint64_t one = (bits >> 32) * low + ((bits & UINT32_MAX) * low >> 32);
        const uint64_t other = (bits & UINT32_MAX) * high + (one & UINT32_MAX);
        values[i] = first + (bits >> 32) * high + (one >> 32) + (other >> 32);
      }
    }
    if (out.dtype == DType::kInt64) {
      for (int i = 0; i < kCount; ++i) static_cast<int64_t*>(out.data)[col + i] = static_cast<int64_t>(values[i]);
    } else {
      for (int i = 0; i < kCount; ++i) static_cast<int32_t*>(out.data)[col + i] = static_cast<int32_t>(values[i]);
    }
  }
};

struct RandomValues : MapKernel {
  // kRace divides each weight by an exponential variate, so that the largest results are a sample without replacement.
  // It gives -1 for a weight of zero, and infinity only for a weight that is negative or not finite.
  enum Kind : uint8_t { kUniform, kNormal, kBernoulli, kRace };

  Kind kind = kUniform;
  const uint64_t* key = nullptr;
  Buffer weights;  // For the last two kinds.
  Buffer out;

  static constexpr float kLargestFloat = 0x1.fffffep127F;

  BERTH_KERNEL bool repeatable() const { return true; }
  BERTH_KERNEL uint64_t locate(int64_t /*row*/) const { return *key; }

  template <class L>
  BERTH_KERNEL void map(uint64_t secret, int64_t col) const {
    uint64_t bits[kWidth<L>];
    for (int i = 0; i < kWidth<L>; ++i) bits[i] = random_bits(secret, col + i);
    const auto fine = [&bits] { return generate<L>([&bits](int i) { return above_zero(bits[i]); }); };
    L value = generate<L>([&bits](int i) { return below_one(bits[i]); });
    if (kind == kNormal) {
      // Box and Muller's transform.
      value = sqrt(log(fine()) * L(-2.0F)) * Sine::near_zero(value * L(2 * kPi), true);
    } else if (kind == kBernoulli) {
      value = if_greater(load<L>(weights, col), value, L(1.0F), L(0.0F));
    } else if (kind == kRace) {
      const L weight = load<L>(weights, col);
      const L score = if_equal(weight, L(0.0F), L(-1.0F), min(weight / -log1p(-fine()), L(kLargestFloat)));
      value = if_greater(L(0.0F), weight, L(INFINITY), if_greater(L(INFINITY), weight, score, L(INFINITY)));
    }
    store(out, col, value);
  }
};

// Samples with replacement, by a search in the running sums of each row of weights. It has an index for each sample.
struct SampleRunningSums : IndexedKernel {
  Buffer weights;
  const float* sums = nullptr;
  int64_t length = 0;
  int64_t per_row = 0;
  const uint64_t* key = nullptr;
  int32_t* out = nullptr;
  FaultReporter faults;  // For a total that is not positive and finite.

  template <class L>
  BERTH_KERNEL void run(int64_t index) const {
    const int64_t start = index / per_row * length;
    const float total = sums[start + length - 1];
    if (!(total > 0 && total < INFINITY)) {
      out[index] = 0;
      return faults.report(0);
    }
    const float wanted = total * above_zero(random_bits(*key, index));
    int64_t found = 0;
    for (int64_t left = length; left > 1; left -= left / 2) {
      found += sums[start + found + left / 2 - 1] < wanted ? left / 2 : 0;
    }
    // Where two pieces of the sums meet, rounding can make a step at a weight of zero.
    while (found > 0 && load<float>(weights, start + found) == 0) --found;
    while (found + 1 < length && load<float>(weights, start + found) == 0) ++found;
    out[index] = static_cast<int32_t>(found);
  }
};

BERTH_KERNEL_FAMILY(SequenceKernels, Linspace, IntegerSequence, RandomValues, SampleRunningSums);

}  // namespace berth::kernels

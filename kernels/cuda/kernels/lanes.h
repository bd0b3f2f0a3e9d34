// The GPU's vector lane type (see berth/kernels/lane.h). It also compiles for the host, where the tests run it.
#pragma once

#include "kernels/shared/lane.h"

#ifdef __CUDACC__
// A template, since CUDA forbids __noinline__ on an inline function.
#define BERTH_OUT_OF_LINE \
  template <class = void> \
  __host__ __device__ __noinline__
#else
#define BERTH_OUT_OF_LINE inline
#endif

namespace berth::kernels::cuda {

// The widest load or store of one thread. It is also all the alignment that cuBLASLt and cuDNN are told of, so their
// choice of kernel, and with it the result, does not depend on where the allocator put a tensor.
inline constexpr int kVectorBytes = 16;
inline constexpr int kWarpThreads = 32;

// Eight floats in one thread's registers: one access of a 16-bit dtype, or two of float32.
struct Lanes {
  static constexpr int kWidth = 8;
  float lane[kWidth];

  Lanes() = default;
  BERTH_KERNEL explicit Lanes(float value) {
    for (float& each : lane) each = value;
  }

  static BERTH_KERNEL Lanes from_array(const float (&values)[kWidth]) {
    Lanes result;
    for (int i = 0; i < kWidth; ++i) result.lane[i] = values[i];
    return result;
  }
  static BERTH_KERNEL Lanes load(Buffer from, int64_t index);
};

// Applies a function of floats to each lane.
template <float (*kFunction)(float)>
BERTH_KERNEL Lanes each_lane(Lanes x) {
  for (float& each : x.lane) each = kFunction(each);
  return x;
}

template <float (*kFunction)(float, float)>
BERTH_KERNEL Lanes each_lane(Lanes a, Lanes b) {
  for (int i = 0; i < Lanes::kWidth; ++i) a.lane[i] = kFunction(a.lane[i], b.lane[i]);
  return a;
}

BERTH_KERNEL float add(float a, float b) { return a + b; }
BERTH_KERNEL float subtract(float a, float b) { return a - b; }
BERTH_KERNEL float multiply(float a, float b) { return a * b; }
BERTH_KERNEL float divide(float a, float b) { return a / b; }
BERTH_KERNEL float negate(float x) { return -x; }

BERTH_KERNEL Lanes operator+(Lanes a, Lanes b) { return each_lane<add>(a, b); }
BERTH_KERNEL Lanes operator-(Lanes a, Lanes b) { return each_lane<subtract>(a, b); }
BERTH_KERNEL Lanes operator*(Lanes a, Lanes b) { return each_lane<multiply>(a, b); }
BERTH_KERNEL Lanes operator/(Lanes a, Lanes b) { return each_lane<divide>(a, b); }
BERTH_KERNEL Lanes operator-(Lanes x) { return each_lane<negate>(x); }
BERTH_KERNEL Lanes exp(Lanes x) { return each_lane<kernels::exp>(x); }
BERTH_KERNEL Lanes log(Lanes x) { return each_lane<kernels::log>(x); }
BERTH_KERNEL Lanes log1p(Lanes x) { return each_lane<kernels::log1p>(x); }
BERTH_KERNEL Lanes sqrt(Lanes x) { return each_lane<kernels::sqrt>(x); }
BERTH_KERNEL Lanes abs(Lanes x) { return each_lane<kernels::abs>(x); }
BERTH_KERNEL Lanes max(Lanes a, Lanes b) { return each_lane<kernels::max>(a, b); }
BERTH_KERNEL Lanes min(Lanes a, Lanes b) { return each_lane<kernels::min>(a, b); }
BERTH_KERNEL Lanes times_sigmoid(Lanes factor, Lanes x) {
  for (int i = 0; i < Lanes::kWidth; ++i) x.lane[i] = kernels::times_sigmoid(factor.lane[i], x.lane[i]);
  return x;
}
BERTH_KERNEL Lanes if_greater(Lanes a, Lanes b, Lanes then, Lanes otherwise) {
  for (int i = 0; i < Lanes::kWidth; ++i) {
    a.lane[i] = kernels::if_greater(a.lane[i], b.lane[i], then.lane[i], otherwise.lane[i]);
  }
  return a;
}
BERTH_KERNEL Lanes if_equal(Lanes a, Lanes b, Lanes then, Lanes otherwise) {
  for (int i = 0; i < Lanes::kWidth; ++i) {
    a.lane[i] = kernels::if_equal(a.lane[i], b.lane[i], then.lane[i], otherwise.lane[i]);
  }
  return a;
}

BERTH_KERNEL float sum_lanes(Lanes x) {
  for (int i = 1; i < Lanes::kWidth; ++i) x.lane[0] += x.lane[i];
  return x.lane[0];
}

BERTH_KERNEL float max_lane(Lanes x) {
  for (int i = 1; i < Lanes::kWidth; ++i) x.lane[0] = kernels::max(x.lane[0], x.lane[i]);
  return x.lane[0];
}

// Rounds two floats into one word, the first in its low half.
template <DType kDtype>
BERTH_KERNEL uint32_t narrow_pair(float low, float high) {
#ifdef __CUDACC__
  const auto word_of = [](auto pair) { return reinterpret_cast<const uint32_t&>(pair); };
  return kDtype == DType::kBFloat16 ? word_of(__floats2bfloat162_rn(low, high)) : word_of(__floats2half2_rn(low, high));
#else
  const auto narrow = kDtype == DType::kBFloat16 ? to_bfloat16 : to_float16;
  return narrow(low) | uint32_t{narrow(high)} << 16;
#endif
}

// Lanes as memory holds them, in a floating dtype and at an address that is aligned to kVectorBytes. A thread goes on
// after a fetch, and waits for it only where it looks at a value.
template <DType kOwnDtype>
struct alignas(kVectorBytes) Stored {
  static constexpr DType kDtype = kOwnDtype;
  static constexpr bool kIsFloat32 = kDtype == DType::kFloat32;
  using Element = std::conditional_t<kIsFloat32, float, uint16_t>;

  std::conditional_t<kIsFloat32, float[Lanes::kWidth], uint32_t[Lanes::kWidth / 2]> words;

  static BERTH_KERNEL Element* element(void* data, int64_t index) { return static_cast<Element*>(data) + index; }
  static BERTH_KERNEL bool fits(void* data, int64_t index) {
    return reinterpret_cast<uintptr_t>(element(data, index)) % kVectorBytes == 0;
  }
  static BERTH_KERNEL Stored& at(void* data, int64_t index) { return *reinterpret_cast<Stored*>(element(data, index)); }
  static BERTH_KERNEL Stored& at(const Matrix& matrix, int64_t row, int64_t col) {
    return at(matrix.buffer.data, row * matrix.pitch + col);
  }

  static BERTH_KERNEL Stored from(Lanes value) {
    Stored result;
    for (int i = 0; i < Lanes::kWidth; ++i) {
      if constexpr (kIsFloat32) {
        result.words[i] = value.lane[i];
      } else if (i % 2 == 0) {
        result.words[i / 2] = narrow_pair<kDtype>(value.lane[i], value.lane[i + 1]);
      }
    }
    return result;
  }

  BERTH_KERNEL float operator[](int i) const {
    if constexpr (kIsFloat32) {
      return words[i];
    } else if constexpr (kDtype == DType::kBFloat16) {
      return from_bits(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
    } else {
      return from_float16(static_cast<uint16_t>(words[i / 2] >> i % 2 * 16));
    }
  }
  BERTH_KERNEL Lanes lanes() const {
    return generate<Lanes>([whole = *this](int i) { return whole[i]; });
  }

  // With `accumulate`, adds to what is there.
  BERTH_KERNEL void assign(Lanes value, bool accumulate = false) { *this = from(accumulate ? value + lanes() : value); }
};

using StoredFloat32 = Stored<DType::kFloat32>;
using StoredBFloat16 = Stored<DType::kBFloat16>;
using StoredFloat16 = Stored<DType::kFloat16>;

// For integers and misaligned addresses. Inlined at every access, these two would be most of the module's code.
BERTH_OUT_OF_LINE Lanes load_unusual(Buffer from, int64_t index) {
  const auto* bytes = static_cast<const uint8_t*>(from.data) + index;
  if (from.dtype == DType::kUInt8 && reinterpret_cast<uintptr_t>(bytes) % sizeof(uint64_t) == 0) {
    const uint64_t all = *reinterpret_cast<const uint64_t*>(bytes);
    return generate<Lanes>([all](int i) { return static_cast<float>(static_cast<uint8_t>(all >> 8 * i)); });
  }
  return generate<Lanes>([&](int i) { return load<float>(from, index + i); });
}

BERTH_OUT_OF_LINE void store_unusual(Buffer to, int64_t index, Lanes value) {
  for (int i = 0; i < Lanes::kWidth; ++i) kernels::store(to, index + i, value.lane[i]);
}

BERTH_KERNEL Lanes Lanes::load(Buffer from, int64_t index) {
  if (from.dtype == DType::kFloat32) {
    if (StoredFloat32::fits(from.data, index)) return StoredFloat32::at(from.data, index).lanes();
  } else if (StoredBFloat16::fits(from.data, index)) {
    if (from.dtype == DType::kBFloat16) return StoredBFloat16::at(from.data, index).lanes();
    if (from.dtype == DType::kFloat16) return StoredFloat16::at(from.data, index).lanes();
  }
  return load_unusual(from, index);
}

// In a long kernel, nvcc takes a plain assignment apart into a store for each word.
template <class Layout>
BERTH_KERNEL void store_whole(void* data, int64_t index, Lanes value) {
#ifdef __CUDA_ARCH__
  const Layout whole = Layout::from(value);
  for (size_t i = 0; i < sizeof whole / kVectorBytes; ++i) {
    const uint4 part = reinterpret_cast<const uint4*>(&whole)[i];
    asm volatile("st.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(reinterpret_cast<uint4*>(Layout::element(data, index)) + i),
                 "r"(part.x), "r"(part.y), "r"(part.z), "r"(part.w)
                 : "memory");
  }
#else
  Layout::at(data, index).assign(value);
#endif
}

BERTH_KERNEL void store(Buffer to, int64_t index, Lanes value) {
  if (to.dtype == DType::kFloat32) {
    if (StoredFloat32::fits(to.data, index)) return store_whole<StoredFloat32>(to.data, index, value);
  } else if (StoredBFloat16::fits(to.data, index)) {
    if (to.dtype == DType::kBFloat16) return store_whole<StoredBFloat16>(to.data, index, value);
    if (to.dtype == DType::kFloat16) return store_whole<StoredFloat16>(to.data, index, value);
  }
  store_unusual(to, index, value);
}

}  // namespace berth::kernels::cuda

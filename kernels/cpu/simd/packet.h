// The CPU's lane type, on Eigen's SIMD packets.
#pragma once

#include <Eigen/Core>

#include <cstring>

#include "host/divide_up.h"
#include "kernels/shared/lane.h"

// BERTH_KERNEL, for a lambda.
#define BERTH_INLINE __attribute__((always_inline))

namespace berth::kernels::cpu {

namespace simd = Eigen::internal;
using Register = simd::packet_traits<float>::type;
inline constexpr int kRegisterWidth = simd::packet_traits<float>::size;

using Bits = uint32_t __attribute__((vector_size(sizeof(Register))));
using Integers = int32_t __attribute__((vector_size(sizeof(Register))));
using HalfBits = uint16_t __attribute__((vector_size(sizeof(Register) / 2)));

// One register's worth of 16-bit values, each in the low half of a lane.
BERTH_KERNEL Bits load_halves(const void* data, int64_t index) {
  HalfBits halves;
  std::memcpy(&halves, static_cast<const uint16_t*>(data) + index, sizeof halves);
  // GCC would widen the two halves of the register apart.
#if defined(__AVX512F__)
  return reinterpret_cast<Bits>(_mm512_cvtepu16_epi32(reinterpret_cast<__m256i>(halves)));
#elif defined(__AVX2__)
  return reinterpret_cast<Bits>(_mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(halves)));
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

BERTH_KERNEL void store_bfloat16(void* data, int64_t index, Register value) {
  const auto bits = reinterpret_cast<Bits>(value);
  // Rounding could carry a NaN into an infinity.
  const Bits rounded = simd::pabs(value) >= 0 ? bits + 0x7FFF + (bits >> 16 & 1) : Bits{} + 0x7FC00000;
  const auto halves = __builtin_convertvector(rounded >> 16, HalfBits);
  std::memcpy(static_cast<uint16_t*>(data) + index, &halves, sizeof halves);
}

using Bytes = uint8_t __attribute__((vector_size(kRegisterWidth)));

// GCC would take these two lane by lane.
BERTH_KERNEL Register load_bytes(const void* data, int64_t index) {
  const uint8_t* from = static_cast<const uint8_t*>(data) + index;
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  Bytes bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Register);
#endif
}

BERTH_KERNEL void store_bytes(void* data, int64_t index, Register value) {
  uint8_t* to = static_cast<uint8_t*>(data) + index;
  value = value > 0 ? value : Register{};
  const auto integers = __builtin_convertvector(value < 255 ? value : Register{} + 255, Integers);
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto whole = reinterpret_cast<__m256i>(integers);
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(halves, halves));
#else
  const auto bytes = __builtin_convertvector(integers, Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
#endif
}

// Bytes are converted inline only for an operand that can be nothing else, as that would lengthen every kernel.
BERTH_KERNEL bool is_always_bytes(DType dtype) { return __builtin_constant_p(dtype) && dtype == DType::kUInt8; }

// Convert `count` registers' worth from and to the other dtypes. These and the other slow paths take a Buffer in
// pieces: passing it whole makes the compiler assemble it in memory, at the cost of a stall, even when the call does
// not happen.
void load_converted(void* data, DType dtype, int64_t index, Register* values, int count);
void store_converted(void* data, DType dtype, int64_t index, const Register* values, int count);

// Shorter than Eigen's, and right for subnormals too. With x = 2^n * m and m near one, it is the series in (m - 1) / (m
// + 1).
BERTH_KERNEL Register log_of(Register x) {
  const auto tiny = x < 0x1p-126F;
  const auto bits = reinterpret_cast<Integers>(simd::pabs(tiny ? x * 0x1p23F : x));
  constexpr int32_t kRootOfHalf = 0x3F3504F3;
  const Integers n = (bits - kRootOfHalf) >> 23;
  const auto m = reinterpret_cast<Register>(reinterpret_cast<Bits>(bits) - (reinterpret_cast<Bits>(n) << 23));
  const Register s = (m - 1) / (m + 1);
  const Register q = s * s;
  const Register series = s * (2 + q * (2.0F / 3 + q * (2.0F / 5 + q * (2.0F / 7 + q * (2.0F / 9)))));
  const Register result = series + __builtin_convertvector(n - (tiny & 23), Register) * 0.693147181F;
  const Register special = x == 0 ? Register{} - INFINITY : x < 0 ? Register{} + NAN : x;
  return ((x > 0) & (x < INFINITY)) ? result : special;
}

// As std::max and std::min, which give x if either is NaN. Against a constant, GCC would compare and then blend.
#if defined(__AVX512F__)
BERTH_KERNEL Register larger(Register x, Register y) { return _mm512_max_ps(y, x); }
BERTH_KERNEL Register smaller(Register x, Register y) { return _mm512_min_ps(y, x); }
#elif defined(__AVX2__)
BERTH_KERNEL Register larger(Register x, Register y) { return _mm256_max_ps(y, x); }
BERTH_KERNEL Register smaller(Register x, Register y) { return _mm256_min_ps(y, x); }
#else
BERTH_KERNEL Register larger(Register x, Register y) { return x < y ? y : x; }
BERTH_KERNEL Register smaller(Register x, Register y) { return y < x ? y : x; }
#endif

// N registers. Several share a kernel's overhead, and each step is issued for all of them before the next, which hides
// the latency of long chains such as exp.
//
// With a width of one, it takes the columns that do not fill a register. Those then round exactly as the others do, so
// a value does not depend on which slice of a tensor it is computed in.
template <int N, int kLanes = N* kRegisterWidth>
struct Packets {
  static constexpr int kWidth = kLanes;
  Register part[N];

  Packets() = default;
  BERTH_KERNEL explicit Packets(float value) {
    BERTH_UNROLL for (int i = 0; i < N; ++i) part[i] = simd::pset1<Register>(value);
  }

  template <class Function, class... Arguments>
  static BERTH_KERNEL Packets each(Function function, Arguments... arguments) {
    Packets result;
    BERTH_UNROLL for (int i = 0; i < N; ++i) result.part[i] = function(arguments.part[i]...);
    return result;
  }

  static BERTH_KERNEL Packets from_array(const float* values) { return load({const_cast<float*>(values)}, 0); }

  static BERTH_KERNEL Packets load(Buffer from, int64_t index) {
    if constexpr (kWidth == 1) return Packets(kernels::load<float>(from, index));
    Packets result;
    if (from.dtype == DType::kFloat32) [[likely]] {
      const float* data = static_cast<const float*>(from.data) + index;
      BERTH_UNROLL for (int i = 0; i < N; ++i) result.part[i] = simd::ploadu<Register>(data + i * kRegisterWidth);
    } else if (from.dtype == DType::kBFloat16) {
      BERTH_UNROLL for (int i = 0; i < N; ++i) {
        result.part[i] = reinterpret_cast<Register>(load_halves(from.data, index + i * kRegisterWidth) << 16);
      }
    } else if (is_always_bytes(from.dtype)) {
      BERTH_UNROLL for (int i = 0; i < N; ++i) result.part[i] = load_bytes(from.data, index + i * kRegisterWidth);
    } else {
      // Through a copy, as the registers of `result` would otherwise live in memory on every path.
      Register converted[N];
      load_converted(from.data, from.dtype, index, converted, N);
      BERTH_UNROLL for (int i = 0; i < N; ++i) result.part[i] = converted[i];
    }
    return result;
  }

  friend BERTH_KERNEL void store(Buffer to, int64_t index, Packets value) {
    if constexpr (kWidth == 1) return kernels::store(to, index, value.part[0][0]);
    if (to.dtype == DType::kFloat32) [[likely]] {
      float* data = static_cast<float*>(to.data) + index;
      BERTH_UNROLL for (int i = 0; i < N; ++i) simd::pstoreu(data + i * kRegisterWidth, value.part[i]);
    } else if (to.dtype == DType::kBFloat16) {
      BERTH_UNROLL for (int i = 0; i < N; ++i) store_bfloat16(to.data, index + i * kRegisterWidth, value.part[i]);
    } else if (is_always_bytes(to.dtype)) {
      BERTH_UNROLL for (int i = 0; i < N; ++i) store_bytes(to.data, index + i * kRegisterWidth, value.part[i]);
    } else {
      Register copy[N];
      BERTH_UNROLL for (int i = 0; i < N; ++i) copy[i] = value.part[i];
      store_converted(to.data, to.dtype, index, copy, N);
    }
  }

  using R = Register;
  // clang-format off
  friend BERTH_KERNEL Packets operator+(Packets a, Packets b) { return each([](R x, R y) { return x + y; }, a, b); }
  friend BERTH_KERNEL Packets operator-(Packets a, Packets b) { return each([](R x, R y) { return x - y; }, a, b); }
  friend BERTH_KERNEL Packets operator*(Packets a, Packets b) { return each([](R x, R y) { return x * y; }, a, b); }
  friend BERTH_KERNEL Packets operator/(Packets a, Packets b) { return each([](R x, R y) { return x / y; }, a, b); }
  friend BERTH_KERNEL Packets operator-(Packets a) { return each([](R x) { return -x; }, a); }
  friend BERTH_KERNEL Packets max(Packets a, Packets b) { return each([](R x, R y) { return larger(x, y); }, a, b); }
  friend BERTH_KERNEL Packets min(Packets a, Packets b) { return each([](R x, R y) { return smaller(x, y); }, a, b); }
  friend BERTH_KERNEL Packets abs(Packets a) { return each([](R x) { return simd::pabs(x); }, a); }
  friend BERTH_KERNEL Packets sqrt(Packets a) { return each([](R x) { return simd::psqrt(x); }, a); }
  friend BERTH_KERNEL Packets round_down(Packets a) { return each([](R x) { return simd::pfloor(x); }, a); }
  friend BERTH_KERNEL Packets round_nearest(Packets a) { return each([](R x) { return simd::print(x); }, a); }
  // clang-format on
  friend BERTH_KERNEL Packets if_greater(Packets a, Packets b, Packets then, Packets otherwise) {
    return each([](R x, R y, R t, R o) { return x > y ? t : o; }, a, b, then, otherwise);
  }
  friend BERTH_KERNEL Packets if_equal(Packets a, Packets b, Packets then, Packets otherwise) {
    return each([](R x, R y, R t, R o) { return x == y ? t : o; }, a, b, then, otherwise);
  }
  friend BERTH_KERNEL Packets log(Packets x) {
    return each([](R value) { return log_of(value); }, x);
  }
  friend BERTH_KERNEL Packets log1p(Packets x) {
    // Puts back what rounding the sum has lost. That is NaN only where the logarithm is not finite.
    const Packets sum = x + Packets(1.0F);
    const Packets lost = (x - (sum - Packets(1.0F))) / sum;
    return log(sum) + if_equal(lost, lost, lost, Packets(0.0F));
  }
  // Half the cost of Eigen's, because it saturates at exp(+-87). The relative error is under 3e-7 + 2e-8 * |x|.
  friend BERTH_KERNEL Packets exp(Packets x) {
    using P = Packets;
    const P log2_e(1.44269504F);
    // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
    const P rounder(0x1.8p23F + 127);
    x = min(max(x, P(-87.0F)), P(87.0F));
    const P rounded = x * log2_e + rounder;
    const P f = x * log2_e - (rounded - rounder);
    P power = f * P(0.00132647272F) + P(0.00967151281F);
    BERTH_UNROLL for (const float term : {0.0555073374F, 0.240222421F, 0.693146978F, 1.0F}) power = power * f + P(term);
    return power * each([](R n) { return reinterpret_cast<R>(reinterpret_cast<Bits>(n) << 23); }, rounded);
  }
  friend BERTH_KERNEL float sum_lanes(Packets a) requires(kWidth == kRegisterWidth) { return simd::predux(a.part[0]); }
  friend BERTH_KERNEL float max_lane(Packets a) requires(kWidth == kRegisterWidth) {
    return simd::predux_max(a.part[0]);
  }
};

using Packet = Packets<1>;
using Single = Packets<1, 1>;

// Touch only the first `count` lanes' memory, if that is fewer than all. The other lanes load as zero.
Packet load_few(void* data, DType dtype, int64_t index, int64_t count);
void store_few(void* data, DType dtype, int64_t index, Packet value, int64_t count);

BERTH_KERNEL Packet load_up_to(Buffer from, int64_t index, int64_t count) {
  if (count >= Packet::kWidth) [[likely]] {
    return Packet::load(from, index);
  }
  return load_few(from.data, from.dtype, index, count);
}

BERTH_KERNEL void store_up_to(Buffer to, int64_t index, Packet value, int64_t count) {
  if (count >= Packet::kWidth) [[likely]] {
    return store(to, index, value);
  }
  store_few(to.data, to.dtype, index, value, count);
}

// Calls function(dtype), inlined once for each dtype that is fast, so that its loads and stores need no branch.
template <class Function>
BERTH_KERNEL void specialize(DType dtype, const Function& function) {
  if (dtype == DType::kFloat32) return function(DType::kFloat32);
  if (dtype == DType::kBFloat16) return function(DType::kBFloat16);
  function(dtype);
}

constexpr int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }
constexpr int64_t whole_packets(int64_t count) { return round_up(count, Packet::kWidth); }

inline Buffer advance(Buffer buffer, int64_t elements) {
  return {static_cast<std::byte*>(buffer.data) + elements * static_cast<int64_t>(size_of(buffer.dtype)), buffer.dtype};
}

}  // namespace berth::kernels::cpu

// The CPU's lane type, on Eigen's SIMD packets.
#pragma once

#include <Eigen/Core>

#include "berth/kernels/lane.h"

// Loops over registers must be unrolled for their arrays to stay out of memory.
#define BERTH_UNROLL _Pragma("GCC unroll 16")

namespace berth::kernels::cpu {

namespace simd = Eigen::internal;
using Register = simd::packet_traits<float>::type;
inline constexpr int kRegisterWidth = simd::packet_traits<float>::size;

// Convert one register's worth from and to any dtype.
Register load_converted(Buffer from, int64_t index);
void store_converted(Buffer to, int64_t index, Register value);

// Accurate to two units in the last place, at half the cost of Eigen's, because it saturates at exp(+-87).
BERTH_KERNEL Register saturating_exp(Register x) {
  using Bits = uint32_t __attribute__((vector_size(sizeof(Register))));
  const auto all = [](float value) { return simd::pset1<Register>(value); };
  x = simd::pmin(simd::pmax(x, all(-87.0F)), all(87.0F));
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Register rounded = x * 1.44269504F + kRounder;
  const Register n = rounded - kRounder;
  const Register r = x - n * 0.693359375F + n * 2.12194440e-4F;
  const Register series =
      ((((r * 0.00828929059F + 0.0418978221F) * r + 0.166676521F) * r + 0.499991506F) * r + 0.999999701F) * r + 1.0F;
  return series * reinterpret_cast<Register>(reinterpret_cast<Bits>(rounded) << 23);
}

// N registers. Two of them halve a kernel's overhead for each element, and overlap their latencies.
template <int N>
struct Packets {
  static constexpr int kWidth = N * kRegisterWidth;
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

  static BERTH_KERNEL Packets load(Buffer from, int64_t index) {
    Packets result;
    if (from.dtype == DType::kFloat32) [[likely]] {
      const float* data = static_cast<const float*>(from.data) + index;
      BERTH_UNROLL for (int i = 0; i < N; ++i) result.part[i] = simd::ploadu<Register>(data + i * kRegisterWidth);
    } else {
      BERTH_UNROLL for (int i = 0; i < N; ++i) result.part[i] = load_converted(from, index + i * kRegisterWidth);
    }
    return result;
  }

  friend BERTH_KERNEL void store(Buffer to, int64_t index, Packets value) {
    if (to.dtype == DType::kFloat32) [[likely]] {
      float* data = static_cast<float*>(to.data) + index;
      BERTH_UNROLL for (int i = 0; i < N; ++i) simd::pstoreu(data + i * kRegisterWidth, value.part[i]);
    } else {
      BERTH_UNROLL for (int i = 0; i < N; ++i) store_converted(to, index + i * kRegisterWidth, value.part[i]);
    }
  }

  using R = Register;
  // clang-format off
  friend BERTH_KERNEL Packets operator+(Packets a, Packets b) { return each([](R x, R y) { return x + y; }, a, b); }
  friend BERTH_KERNEL Packets operator-(Packets a, Packets b) { return each([](R x, R y) { return x - y; }, a, b); }
  friend BERTH_KERNEL Packets operator*(Packets a, Packets b) { return each([](R x, R y) { return x * y; }, a, b); }
  friend BERTH_KERNEL Packets operator/(Packets a, Packets b) { return each([](R x, R y) { return x / y; }, a, b); }
  friend BERTH_KERNEL Packets operator-(Packets a) { return each([](R x) { return -x; }, a); }
  friend BERTH_KERNEL Packets max(Packets a, Packets b) { return each([](R x, R y) { return x < y ? y : x; }, a, b); }
  friend BERTH_KERNEL Packets min(Packets a, Packets b) { return each([](R x, R y) { return y < x ? y : x; }, a, b); }
  friend BERTH_KERNEL Packets exp(Packets a) { return each([](R x) { return saturating_exp(x); }, a); }
  friend BERTH_KERNEL Packets log1p(Packets a) { return each([](R x) { return simd::generic_plog1p(x); }, a); }
  friend BERTH_KERNEL Packets abs(Packets a) { return each([](R x) { return simd::pabs(x); }, a); }
  friend BERTH_KERNEL Packets sqrt(Packets a) { return each([](R x) { return simd::psqrt(x); }, a); }
  // clang-format on
  friend BERTH_KERNEL Packets if_greater(Packets a, Packets b, Packets then, Packets otherwise) {
    return each([](R x, R y, R t, R o) { return x > y ? t : o; }, a, b, then, otherwise);
  }
  friend BERTH_KERNEL float sum_lanes(Packets a) requires(N == 1) { return simd::predux(a.part[0]); }
  friend BERTH_KERNEL float max_lane(Packets a) requires(N == 1) { return simd::predux_max(a.part[0]); }
};

using Packet = Packets<1>;

// Touch only the first `count` lanes' memory, if that is fewer than all. The other lanes load as zero.
Packet load_few(Buffer from, int64_t index, int64_t count);
void store_few(Buffer to, int64_t index, Packet value, int64_t count);

BERTH_KERNEL Packet load_up_to(Buffer from, int64_t index, int64_t count) {
  if (count >= Packet::kWidth) [[likely]] {
    return Packet::load(from, index);
  }
  return load_few(from, index, count);
}

BERTH_KERNEL void store_up_to(Buffer to, int64_t index, Packet value, int64_t count) {
  if (count >= Packet::kWidth) [[likely]] {
    return store(to, index, value);
  }
  store_few(to, index, value, count);
}

constexpr int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }
constexpr int64_t whole_packets(int64_t count) { return round_up(count, Packet::kWidth); }

inline Buffer advance(Buffer buffer, int64_t elements) {
  return {static_cast<std::byte*>(buffer.data) + elements * static_cast<int64_t>(size_of(buffer.dtype)), buffer.dtype};
}

}  // namespace berth::kernels::cpu

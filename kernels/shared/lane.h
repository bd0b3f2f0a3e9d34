// The vocabulary of kernels that are written once for every back end.
//
// Such a kernel is templated on a lane type L, which holds kWidth<L> floats. L is `float` itself, or a back end's
// vector type that provides, as members or through argument-dependent lookup:
//
//   L(float)  L::kWidth  L::from_array(floats)  L::load(Buffer, index)  store(Buffer, index, L)  + - * / and unary -
//   exp  log  log1p  sqrt  abs  max  min  if_greater  if_equal  sum_lanes  max_lane
//
// Arithmetic is always float32. The dtype of memory is a run-time property that load and store convert from and to.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "berth/kernels/dtype.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define BERTH_KERNEL __host__ __device__ __forceinline__
#else
#define BERTH_KERNEL inline __attribute__((always_inline))
#endif

// Loops over registers must be unrolled for their arrays to stay out of memory. nvcc also unrolls others, unless
// it is told to keep them.
#if defined(__CUDA_ARCH__)
#define BERTH_UNROLL _Pragma("unroll")
#define BERTH_KEEP_LOOP _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define BERTH_UNROLL
#define BERTH_KEEP_LOOP
#else
#define BERTH_UNROLL _Pragma("GCC unroll 16")
#define BERTH_KEEP_LOOP
#endif

namespace berth::kernels {

// Elements in a device's memory. An optional operand that is absent has no data. Bool is labelled uint8.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// Rows of adjacent elements that start `pitch` elements apart. An NHWC tensor, or a slice of its channels, is a Matrix
// with a row for each pixel.
struct Matrix {
  Buffer buffer;
  int64_t pitch = 0;
};

template <class L>
inline constexpr int kWidth = L::kWidth;
template <>
inline constexpr int kWidth<float> = 1;

#ifdef __CUDACC__
BERTH_KERNEL float from_bfloat16(uint16_t bits) { return __bfloat162float(__nv_bfloat16_raw{bits}); }
BERTH_KERNEL uint16_t to_bfloat16(float value) { return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x; }
BERTH_KERNEL float from_float16(uint16_t bits) { return __half2float(__half_raw{bits}); }
BERTH_KERNEL uint16_t to_float16(float value) { return __half_raw(__float2half_rn(value)).x; }
#else
// Narrowing rounds to the nearest value, and ties to even.
float from_bfloat16(uint16_t bits);
uint16_t to_bfloat16(float value);
float from_float16(uint16_t bits);
uint16_t to_float16(float value);
#endif

// The bits of floats that are not negative sort as the floats do.
BERTH_KERNEL uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

BERTH_KERNEL float from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

BERTH_KERNEL float exp(float x) { return ::expf(x); }
BERTH_KERNEL float log(float x) { return ::logf(x); }
BERTH_KERNEL float log1p(float x) { return ::log1pf(x); }
BERTH_KERNEL float sqrt(float x) { return ::sqrtf(x); }
BERTH_KERNEL float abs(float x) { return ::fabsf(x); }
// Both give `a` if either argument is NaN.
BERTH_KERNEL float max(float a, float b) { return a < b ? b : a; }
BERTH_KERNEL float min(float a, float b) { return b < a ? b : a; }
BERTH_KERNEL float if_greater(float a, float b, float then, float otherwise) { return a > b ? then : otherwise; }
BERTH_KERNEL float if_equal(float a, float b, float then, float otherwise) { return a == b ? then : otherwise; }
BERTH_KERNEL float sum_lanes(float x) { return x; }
BERTH_KERNEL float max_lane(float x) { return x; }

template <class L>
BERTH_KERNEL L times_sigmoid(L factor, L x) {
  return factor / (L(1.0F) + exp(-x));
}

#ifdef __CUDA_ARCH__
// Five instructions. An exact exp and quotient take more time than a GPU needs to read and write the values.
BERTH_KERNEL float times_sigmoid(float factor, float x) {
  float power = 0;
  float sigmoid = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
  return factor * sigmoid;
}
#endif

template <class L>
BERTH_KERNEL L sigmoid(L x) {
  return times_sigmoid(L(1.0F), x);
}

// log(1 + exp(x)): the binary cross-entropy of a logit whose target is zero.
template <class L>
BERTH_KERNEL L softplus(L x) {
  return max(x, L(0.0F)) + log1p(exp(-abs(x)));
}

template <class L>
BERTH_KERNEL L load(Buffer from, int64_t index) {
  if constexpr (std::is_same_v<L, float>) {
    if (from.dtype == DType::kFloat32) return static_cast<const float*>(from.data)[index];
    if (from.dtype == DType::kUInt8) return static_cast<const uint8_t*>(from.data)[index];
    if (from.dtype == DType::kInt32) return static_cast<float>(static_cast<const int32_t*>(from.data)[index]);
    if (from.dtype == DType::kInt64) return static_cast<float>(static_cast<const int64_t*>(from.data)[index]);
    const uint16_t bits = static_cast<const uint16_t*>(from.data)[index];
    return from.dtype == DType::kBFloat16 ? from_bfloat16(bits) : from_float16(bits);
  } else {
    return L::load(from, index);
  }
}

// Integers are truncated toward zero and saturate; NaN gives the lowest value.
BERTH_KERNEL void store(Buffer to, int64_t index, float value) {
  if (to.dtype == DType::kFloat32) {
    static_cast<float*>(to.data)[index] = value;
  } else if (to.dtype == DType::kUInt8) {
    static_cast<uint8_t*>(to.data)[index] = static_cast<uint8_t>(min(max(0.0F, value), 255.0F));
  } else if (to.dtype == DType::kInt32) {
    static_cast<int32_t*>(to.data)[index] = value >= 0x1p31F ? INT32_MAX : static_cast<int32_t>(max(-0x1p31F, value));
  } else if (to.dtype == DType::kInt64) {
    static_cast<int64_t*>(to.data)[index] = value >= 0x1p63F ? INT64_MAX : static_cast<int64_t>(max(-0x1p63F, value));
  } else {
    static_cast<uint16_t*>(to.data)[index] = to.dtype == DType::kBFloat16 ? to_bfloat16(value) : to_float16(value);
  }
}

template <class L>
BERTH_KERNEL L load(const float* from, int64_t index) {
  return load<L>(Buffer{const_cast<float*>(from), DType::kFloat32}, index);
}

template <class L>
BERTH_KERNEL void store(float* to, int64_t index, L value) {
  store(Buffer{to, DType::kFloat32}, index, value);
}

template <class L>
BERTH_KERNEL L load(const Matrix& from, int64_t row, int64_t col) {
  return load<L>(from.buffer, row * from.pitch + col);
}

// With `accumulate`, adds to what is there.
template <class L>
BERTH_KERNEL void store(const Matrix& to, int64_t row, int64_t col, L value, bool accumulate = false) {
  if (accumulate) value = value + load<L>(to, row, col);
  store(to.buffer, row * to.pitch + col, value);
}

// The lanes function(0), function(1) and so on.
template <class L, class Function>
BERTH_KERNEL L generate(const Function& function) {
  if constexpr (kWidth<L> == 1) {
    return L(function(0));
  } else {
    float lanes[kWidth<L>];
    for (int i = 0; i < kWidth<L>; ++i) lanes[i] = function(i);
    return L::from_array(lanes);
  }
}

// Floats tell this many positions apart.
inline constexpr int64_t kMaxCounted = int64_t{1} << 24;

template <class L>
BERTH_KERNEL L count_from(int64_t first) {
  return generate<L>([start = static_cast<int>(first)](int i) { return static_cast<float>(start + i); });
}

// Unlike max and min, these give NaN if either argument is.
template <class L>
BERTH_KERNEL L maximum(L a, L b) {
  return if_equal(b, b, max(a, b), b);
}

template <class L>
BERTH_KERNEL L minimum(L a, L b) {
  return if_equal(b, b, min(a, b), b);
}

// The four kinds of shared kernel. A back end implements each kind once, and so runs every kernel of that kind.
// Results never depend on the order of the calls, and no two calls write the same element. A grid or
// count may be empty.

// `template <class L> void map(int64_t row, int64_t col) const` computes kWidth<L> adjacent columns of one row. The
// back end covers the grid exactly once, with lanes of width one for the columns that do not fill a wider one.
// A kernel with work to do once for a row hides locate(), and its map() then takes that function's result for `row`.
struct MapKernel {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t cost = 1;  // About how many elements are read for each column. It guides only how the work is shared out.

  // Hidden by a kernel whose columns each read at places of their own, and so gain nothing from a GPU's vectors.
  static constexpr bool kGathers = false;

  BERTH_KERNEL int64_t locate(int64_t row) const { return row; }
  // Hidden by a kernel that reads nothing that it writes. A last lane may then overlap the one before it.
  BERTH_KERNEL bool repeatable() const { return false; }
};

// `template <class ThreadGroup> void run(int64_t row, const ThreadGroup& group) const` is called for each row by every
// member of a group: one CPU thread, or some adjacent GPU threads. With `count` at most `cols`, and functions of (L
// lane, int64_t col) that get lanes as map() does:
//
//   group.for_each(count, step)                 calls `step` over the columns. A column always falls to the same member
//   group.fold(count, identity, combine, term)  gives every member the combination of the terms, taken in an order that
//                                              is the same from run to run. `combine` takes two lanes of any one type
//   group.leads()                               is true for one member
//   group.member(), group.size()                 let a kernel share out work in its own way
//   group.agree(own, combine)                   gives every member the combination of a uint64_t from each, and lets
//                                              it see what the others wrote before
//
// Unless `alone` is set, rows keep step on a GPU: each must fold and agree the same number of times, and write only
// inside for_each() or where leads() is true.
struct RowKernel {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t cost = 1;
  bool alone = false;
};

template <class ThreadGroup, class Term>
BERTH_KERNEL float sum_over(const ThreadGroup& group, int64_t count, const Term& term) {
  return group.fold(
      count, 0.0F, [](auto a, auto b) { return a + b; }, term);
}

// `template <class L> void terms(int64_t row, int64_t col, L (&out)[kSums]) const` gives the terms of `kSums` sums for
// adjacent columns of one row. The back end adds them over the rows, in an order that is the same from run to run, and
// then calls `void finish(int64_t col, const float (&sums)[kSums]) const` once for each column, also with no rows.
// Other columns may still be summed meanwhile, so finish() writes nothing that their terms read.
struct ReduceKernel {
  int64_t rows = 0;
  int64_t cols = 0;
};

// `template <class L> void run(int64_t index) const` is called once for each index below `count`. L is any lane type
// whose width divides 16.
struct IndexedKernel {
  int64_t count = 0;
};

}  // namespace berth::kernels

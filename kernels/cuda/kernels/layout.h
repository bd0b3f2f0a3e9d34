// What a kernel's machine code assumes of its matrices. That is AnyLayout, or a Stored type: all have that dtype, and
// their rows are whole, aligned vectors. Loads then need no branch, and so can be in flight together.
#pragma once

#include "kernels/cuda/kernels/geometry.h"
#include "kernels/cuda/kernels/lanes.h"
#include "kernels/shared/operands.h"

namespace berth::kernels {
struct NormSum;
struct NormResultGradient;
}  // namespace berth::kernels

namespace berth::kernels::cuda {

struct AnyLayout {};

inline bool is_aligned(Buffer buffer, int64_t index) {
  return (reinterpret_cast<uintptr_t>(buffer.data) + index * size_of(buffer.dtype)) % kVectorBytes == 0;
}

// True of an absent matrix.
inline bool holds_vectors(const Matrix& matrix, DType dtype) {
  const Buffer& buffer = matrix.buffer;
  return buffer.data == nullptr || (buffer.dtype == dtype && is_aligned(buffer, 0) && is_aligned(buffer, matrix.pitch));
}

template <int kInputs, int kConstants>
bool holds_vectors(const Operands<kInputs, kConstants>& sweep, DType dtype) {
  bool holds = is_floating(dtype) && (sweep.out == nullptr || holds_vectors(*sweep.out, dtype));
  for (const Matrix* input : sweep.inputs) holds = holds && holds_vectors(*input, dtype);
  for (const auto& [buffer, first] : sweep.constants) {
    holds = holds && (buffer.dtype == dtype || buffer.dtype == DType::kFloat32) && is_aligned(buffer, first);
  }
  return holds;
}

// The Access (see spatial.h) of a kernel that has a Stored layout.
template <class Layout>
struct VectorAccess {
  template <class L>
  static BERTH_KERNEL L read(const Matrix& from, int64_t row, int64_t col) {
    return Layout::at(from, row, col).lanes();
  }
  static BERTH_KERNEL void write(const Matrix& to, int64_t row, int64_t col, Lanes value, bool accumulate = false) {
    if (accumulate) value = value + read<Lanes>(to, row, col);
    store_whole<Layout>(to.buffer.data, row * to.pitch + col, value);
  }

  // In a float from 2^23 on, the low bits are an integer. That is several times as fast as a conversion.
  static constexpr float kIntegerBase = 0x1p23F;

  template <class L>
  static BERTH_KERNEL L read_bytes(uint8_t* from, int64_t index) {
    const uint64_t all = *reinterpret_cast<const uint64_t*>(from + index);
    return generate<Lanes>(
        [all](int i) { return from_bits(bits_of(kIntegerBase) | static_cast<uint8_t>(all >> 8 * i)) - kIntegerBase; });
  }
  static BERTH_KERNEL void write_bytes(uint8_t* to, int64_t index, Lanes value) {
    uint64_t all = 0;
    for (int i = 0; i < Lanes::kWidth; ++i) all |= uint64_t{bits_of(value.lane[i] + kIntegerBase) & 0xFF} << 8 * i;
    *reinterpret_cast<uint64_t*>(to + index) = all;
  }
};

template <class Function>
auto with_16_bits(DType dtype, const Function& function) {
  return dtype == DType::kBFloat16 ? function(StoredBFloat16()) : function(StoredFloat16());
}

// Returns function(layout) for the layout in which a Map or Reduce kernel runs.
template <class K, class Function>
auto with_layout(const K& kernel, const Function& function) {
  if constexpr (DeclaresOperands<K>) {
    const DType dtype = kernel.sweep().inputs[0]->buffer.dtype;
    if (thread_mapping_of(kernel) == ThreadMapping::kVectorsOfRows && holds_vectors(kernel.sweep(), dtype)) {
      if (dtype != DType::kFloat32) return with_16_bits(dtype, function);
      // A GPU fuses in 16 bits only, so these need no code of their own for float32.
      if constexpr (!std::is_same_v<K, NormSum> && !std::is_same_v<K, NormResultGradient>)
        return function(StoredFloat32());
    }
  } else if constexpr (NamesMatrices<K>) {
    const auto [in, out, bytes] = kernel.matrices();
    const DType dtype = in.buffer.dtype;
    if (size_of(dtype) == 2 && has_whole_vectors(kernel.cols) && holds_vectors(in, dtype) &&
        holds_vectors(out, dtype) && is_aligned({bytes, DType::kUInt8}, 0)) {
      return with_16_bits(dtype, function);
    }
  }
  return function(AnyLayout());
}

template <OnStrips K, class Function>
auto with_layout(const K& kernel, const Function& function) {
  return with_16_bits(kernel.images.dtype, function);
}

}  // namespace berth::kernels::cuda

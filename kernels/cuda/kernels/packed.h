// The thread body of an elementwise kernel whose operands are all packed, aligned and in one 16-bit dtype. A thread has
// no strides to follow and no dtype to test, and fetches several vectors of each input before it uses any.
#pragma once

#include <algorithm>

#include "kernels/cuda/kernels/layout.h"
#include "kernels/shared/elementwise/dropout.h"
#include "kernels/shared/elementwise/elementwise.h"

namespace berth::kernels {
struct Unary;
struct UnaryGradient;
}  // namespace berth::kernels

namespace berth::kernels::cuda {

// How such a kernel's operands and values are reached.
template <class K>
struct Packed {
  static constexpr int kInputs = 0;
};

// The other functions are seldom large, and would be much code.
template <class F>
struct Packed<Elementwise<F>> {
  static constexpr int kInputs = MemberOf<F, TypeList<Copy, Affine, Arithmetic, Unary, UnaryGradient>> ? F::kInputs : 0;
  const Elementwise<F>& kernel;

  BERTH_KERNEL explicit Packed(const Elementwise<F>& of) : kernel(of) {}
  static bool has_unit_strides(const Elementwise<F>& of) {
    return of.out.col_stride == 1 &&
           std::all_of(of.inputs, of.inputs + kInputs, [](const Strided& input) { return input.col_stride == 1; });
  }
  static BERTH_KERNEL const Buffer& input(const Elementwise<F>& of, int i) { return of.inputs[i].buffer; }
  static BERTH_KERNEL const Buffer& out(const Elementwise<F>& of) { return of.out.buffer; }
  BERTH_KERNEL Lanes value(const Lanes* in, int64_t /*col*/) const { return kernel.function(in); }
};

template <>
struct Packed<Dropout> {
  static constexpr int kInputs = 1;
  const Dropout& kernel;
  uint64_t secret;

  BERTH_KERNEL explicit Packed(const Dropout& of) : kernel(of), secret(of.locate(0)) {}
  static bool has_unit_strides(const Dropout& /*of*/) { return true; }
  static BERTH_KERNEL const Buffer& input(const Dropout& of, int /*i*/) { return of.x; }
  static BERTH_KERNEL const Buffer& out(const Dropout& of) { return of.y; }
  BERTH_KERNEL Lanes value(const Lanes* in, int64_t col) const { return in[0] * kernel.factors<Lanes>(secret, col); }
};

template <class K>
concept CanBePacked = (Packed<K>::kInputs > 0);

template <CanBePacked K>
bool is_packed(const K& kernel) {
  const DType dtype = Packed<K>::out(kernel).dtype;
  bool packed = is_floating(dtype) && size_of(dtype) == 2 && kernel.rows == 1 && kernel.cols % Lanes::kWidth == 0 &&
                Packed<K>::has_unit_strides(kernel) && is_aligned(Packed<K>::out(kernel), 0);
  for (int i = 0; i < Packed<K>::kInputs; ++i) {
    packed = packed && Packed<K>::input(kernel, i).dtype == dtype && is_aligned(Packed<K>::input(kernel, i), 0);
  }
  return packed;
}

// A block takes `depth` runs of adjacent vectors, once there are enough to fill a large card that way.
inline Geometry packed_geometry(const MapKernel& kernel) {
  constexpr int64_t kResidentThreads = 1 << 17;
  const int64_t vectors = kernel.cols / Lanes::kWidth;
  const auto threads = static_cast<int>(std::clamp<int64_t>(vectors, 1, kMaxBlockThreads));
  const auto depth = static_cast<int>(std::clamp<int64_t>(vectors / kResidentThreads, 1, kMaxDepth));
  const int64_t each = int64_t{threads} * depth;
  return {.rows = 1,
          .units = vectors,
          .vectors = vectors,
          .tile_units = threads,
          .row_blocks = static_cast<int>((vectors + each - 1) / each),
          .unit_blocks = 1,
          .depth = depth};
}

template <class Layout, class K, class Thread>
BERTH_KERNEL void packed_body(const K& kernel, const Geometry& grid, const Thread& thread) {
  constexpr int kInputs = Packed<K>::kInputs;
  const int64_t first = int64_t{thread.row_block} * grid.depth * grid.tile_units + thread.unit;
  const int64_t whole = first + int64_t{grid.depth} * grid.tile_units;
  const int64_t end = whole < grid.vectors ? whole : grid.vectors;
  Layout fetched[kMaxDepth][kInputs] = {};
  BERTH_UNROLL for (int d = 0; d < kMaxDepth; ++d) {
    const int64_t vector = first + d * grid.tile_units;
    BERTH_UNROLL for (int i = 0; i < kInputs; ++i) {
      if (vector < end) fetched[d][i] = Layout::at(Packed<K>::input(kernel, i).data, vector * Lanes::kWidth);
    }
  }
  const Packed<K> packed(kernel);
  // The vectors move up through the registers, so that the function's code is there only once.
  BERTH_KEEP_LOOP for (int64_t vector = first; vector < end; vector += grid.tile_units) {
    const int64_t col = vector * Lanes::kWidth;
    Lanes in[kInputs + 1] = {};
    BERTH_UNROLL for (int i = 0; i < kInputs; ++i) in[i] = fetched[0][i].lanes();
    VectorAccess<Layout>::write({Packed<K>::out(kernel)}, 0, col, packed.value(in, col), kernel.accumulate);
    BERTH_UNROLL for (int d = 1; d < kMaxDepth; ++d) {
      BERTH_UNROLL for (int i = 0; i < kInputs; ++i) fetched[d - 1][i] = fetched[d][i];
    }
  }
}

}  // namespace berth::kernels::cuda

// Running sums and products, as the recurrence y[i] = factor[i] * y[i - 1] + term[i] along the middle axis of packed
// [outer, length, inner].
//
// A long axis is cut into pieces. One launch finds each piece's own factor and term, the same recurrence over those
// gives the value at the end of each piece, and a last launch starts each piece from there.
#pragma once

#include "kernels/shared/kernel.h"

namespace berth::kernels {

// Its rows are the pieces, and its columns the inner axis. Operands are all floating, or all int64.
struct Scan : MapKernel {
  // One may be absent. y starts from zero, or without terms from one.
  Buffer factors;
  Buffer terms;
  int64_t length = 0;
  int64_t piece_length = 0;
  int64_t pieces = 1;
  bool reverse = false;    // It goes from the axis's end. Pieces are numbered in the order that it takes them.
  bool exclusive = false;  // It writes y[i - 1] for y[i].
  Buffer piece_ends;       // [outer, pieces, inner], unless there is one piece.
  Buffer out;
  // Without `out`, it writes these for the operands that are present: [outer, pieces, inner].
  Buffer piece_factors;
  Buffer piece_terms;

  BERTH_KERNEL bool repeatable() const { return true; }

  // read(buffer, index) and write(buffer, index, value) take values of type V.
  template <bool kFactors, bool kTerms, class V, class Read, class Write>
  BERTH_KERNEL void walk(int64_t row, int64_t col, V zero, V one, const Read& read, const Write& write) const {
    const int64_t outer = pieces == 1 ? row : row / pieces;
    const int64_t first = (row - outer * pieces) * piece_length;
    int64_t left = length - first < piece_length ? length - first : piece_length;
    int64_t at = (outer * length + (reverse ? length - 1 - first : first)) * cols + col;
    const int64_t step = reverse ? -cols : cols;
    const auto next = [&](V y) {
      if constexpr (kFactors) y = y * read(factors, at);
      if constexpr (kTerms) y = y + read(terms, at);
      return y;
    };
    V y = kTerms ? zero : one;
    if (out.data == nullptr) {
      V product = one;
      for (; left > 0; --left, at += step) {
        y = next(y);
        if constexpr (kFactors && kTerms) product = product * read(factors, at);
      }
      if constexpr (kFactors) write(piece_factors, row * cols + col, kTerms ? product : y);
      if constexpr (kTerms) write(piece_terms, row * cols + col, y);
      return;
    }
    if (first > 0) y = read(piece_ends, (row - 1) * cols + col);
    for (; left > 0; --left, at += step) {
      const V before = y;
      y = next(y);
      write(out, at, kFactors && exclusive ? before : y);
    }
  }

  template <class V, class Read, class Write>
  BERTH_KERNEL void walk_any(int64_t row, int64_t col, V zero, V one, const Read& read, const Write& write) const {
    if (factors.data == nullptr) return walk<false, true>(row, col, zero, one, read, write);
    if (terms.data == nullptr) return walk<true, false>(row, col, zero, one, read, write);
    walk<true, true>(row, col, zero, one, read, write);
  }

  // For operands that all have the type T.
  template <class T>
  BERTH_KERNEL void walk_plain(int64_t row, int64_t col) const {
    walk_any(
        row, col, T(0), T(1), [](const Buffer& from, int64_t at) { return static_cast<const T*>(from.data)[at]; },
        [](const Buffer& to, int64_t at, T value) { static_cast<T*>(to.data)[at] = value; });
  }

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    if (factors.dtype == DType::kInt64 || terms.dtype == DType::kInt64) {
      BERTH_KEEP_LOOP for (int i = 0; i < kWidth<L>; ++i) walk_plain<uint64_t>(row, col + i);
    } else if (kWidth<L> == 1 && factors.dtype == DType::kFloat32 && terms.dtype == DType::kFloat32 &&
               out.dtype == DType::kFloat32) {
      walk_plain<float>(row, col);
    } else {
      walk_any(
          row, col, L(0.0F), L(1.0F), [](const Buffer& from, int64_t at) { return load<L>(from, at); },
          [](const Buffer& to, int64_t at, L value) { store(to, at, value); });
    }
  }
};

BERTH_KERNEL_FAMILY(ScanKernels, Scan);

}  // namespace berth::kernels

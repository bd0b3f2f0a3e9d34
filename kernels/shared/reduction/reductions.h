#pragma once

#include "kernels/shared/fault.h"
#include "kernels/shared/kernel.h"
#include "kernels/shared/operands.h"

namespace berth::kernels {

enum class Term : uint8_t { kValue, kSquare, kSoftplus };

// out[col] = scale * the sum of term(x[row, col]) over the rows.
struct SumRows : ReduceKernel {
  static constexpr int kSums = 1;
  Matrix x;
  Buffer out;
  float scale = 1;
  Term term = Term::kValue;
  bool accumulate = false;

  BERTH_KERNEL Operands<1, 0> sweep() const { return {{&x}}; }

  template <class L>
  BERTH_KERNEL void terms(int64_t row, int64_t col, L (&result)[kSums]) const {
    terms_of_operands(*this, row, col, result);
  }
  template <class L, class Element>
  BERTH_KERNEL void terms_at(const Element& element, L (&result)[kSums]) const {
    const L value = element.input(0);
    result[0] = term == Term::kValue ? value : term == Term::kSquare ? value * value : softplus(value);
  }
  BERTH_KERNEL void finish(int64_t col, const float (&sums)[kSums]) const {
    store(Matrix{out}, 0, col, sums[0] * scale, accumulate);
  }
};

// Several sums of float32 arrays in one launch, with an index for each element of their results.
struct AddParts : IndexedKernel {
  static constexpr int kMaxSums = 8;
  struct Sum {
    const float* parts = nullptr;  // [count, size]
    float* out = nullptr;
    int64_t size = 0;
    int count = 0;
    bool accumulate = false;
  };
  Sum sums[kMaxSums];

  template <class L>
  BERTH_KERNEL void run(int64_t index) const {
    int own = 0;
    while (index >= sums[own].size) index -= sums[own++].size;
    const Sum sum = sums[own];
    // A GPU has this many loads in flight.
    constexpr int kAtOnce = 16;
    float total = 0;
    BERTH_KEEP_LOOP for (int first = 0; first < sum.count; first += kAtOnce) {
      float terms[kAtOnce];
      BERTH_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        terms[i] = first + i < sum.count ? sum.parts[(first + i) * sum.size + index] : 0;
      }
      BERTH_UNROLL for (int i = kAtOnce - 1; i > 0; --i) terms[i & (i - 1)] += terms[i];
      total += terms[0];
    }
    sum.out[index] = sum.accumulate ? sum.out[index] + total : total;
  }
};

// kFind gives the first position of a value that is sought, or of a NaN, and infinity if there is none.
enum class Fold : uint8_t { kSum, kMax, kMin, kFind, kProduct };

// Folds pieces of the middle axis of a packed [outer, length, inner] into a packed [outer, pieces, inner].
struct FoldOperands {
  Fold fold = Fold::kSum;
  Buffer x;
  int64_t length = 0;
  int64_t piece_length = 0;
  int64_t pieces = 1;
  Buffer sought;  // [outer, inner]
  Buffer out;
  float scale = 1;
  bool accumulate = false;

  struct Piece {
    int64_t row;  // Of the result.
    int64_t outer;
    int64_t first;
    int64_t count;
  };

  BERTH_KERNEL Piece piece(int64_t row) const {
    const int64_t outer = pieces == 1 ? row : row / pieces;
    const int64_t first = (row - outer * pieces) * piece_length;
    return {row, outer, first, length - first < piece_length ? length - first : piece_length};
  }
  template <class L>
  static BERTH_KERNEL L if_found(L value, L wanted, L position) {
    return if_equal(value, value, if_equal(value, wanted, position, L(INFINITY)), position);
  }
};

// For an inner size of one. It has a row for each piece.
struct FoldAlongRows : RowKernel {
  FoldOperands in;

  template <class ThreadGroup>
  BERTH_KERNEL void run(int64_t row, const ThreadGroup& group) const {
    const FoldOperands::Piece piece = in.piece(row);
    const int64_t start = piece.outer * in.length + piece.first;
    const auto value = [&]<class L>(L /*lane*/, int64_t col) { return load<L>(in.x, start + col); };
    const auto smaller = [](auto a, auto b) { return minimum(a, b); };
    float result = 0;
    if (in.fold == Fold::kSum) {
      result = sum_over(group, piece.count, value);
    } else if (in.fold == Fold::kFind) {
      const float wanted = load<float>(in.sought, piece.outer);
      result = group.fold(piece.count, INFINITY, smaller, [&]<class L>(L lane, int64_t col) {
        return in.if_found(value(lane, col), L(wanted), count_from<L>(piece.first + col));
      });
    } else if (in.fold == Fold::kProduct) {
      result = group.fold(
          piece.count, 1.0F, [](auto a, auto b) { return a * b; }, value);
    } else if (in.fold == Fold::kMax) {
      result = group.fold(
          piece.count, -INFINITY, [](auto a, auto b) { return maximum(a, b); }, value);
    } else {
      result = group.fold(piece.count, INFINITY, smaller, value);
    }
    if (group.leads()) store(Matrix{in.out}, 0, row, result * in.scale, in.accumulate);
  }
};

// Its columns are the inner axis.
struct FoldDownColumns : MapKernel {
  FoldOperands in;

  BERTH_KERNEL bool repeatable() const { return !in.accumulate; }
  BERTH_KERNEL FoldOperands::Piece locate(int64_t row) const { return in.piece(row); }

  template <class L>
  BERTH_KERNEL void map(const FoldOperands::Piece& piece, int64_t col) const {
    L result(in.fold == Fold::kSum ? 0 : in.fold == Fold::kProduct ? 1 : in.fold == Fold::kMax ? -INFINITY : INFINITY);
    const L wanted = in.fold == Fold::kFind ? load<L>(in.sought, piece.outer * cols + col) : result;
    for (int64_t at = piece.first; at < piece.first + piece.count; ++at) {
      L value = load<L>(in.x, (piece.outer * in.length + at) * cols + col);
      if (in.fold == Fold::kFind) value = in.if_found(value, wanted, L(static_cast<float>(at)));
      result = in.fold == Fold::kSum       ? result + value
               : in.fold == Fold::kProduct ? result * value
               : in.fold == Fold::kMax     ? maximum(result, value)
                                           : minimum(result, value);
    }
    store(Matrix{in.out, cols}, piece.row, col, result * L(in.scale), in.accumulate);
  }
};

// Folds pieces of the rows of packed integers [outer, length] exactly, in 64 bits. It has an index for each piece. The
// first pass reads `x`, later ones read the `partial` results of the pass before, and the last writes int32, or
// int64 if `x` is that.
struct FoldIntegers : IndexedKernel {
  Fold fold = Fold::kSum;  // Or kMax or kMin.
  // Gives the position of the first extreme, but not of int64. Until the end, a value is the high half and its position
  // the low half.
  bool position = false;
  Buffer x;
  const int64_t* partial = nullptr;
  int64_t length = 0;
  int64_t piece_length = 0;
  int64_t pieces = 1;
  void* out = nullptr;
  FaultReporter overflow;  // For sums.

  BERTH_KERNEL int64_t term(int64_t start, int64_t at) const {
    if (partial != nullptr) return partial[start + at];
    if (x.dtype == DType::kInt64) return static_cast<const int64_t*>(x.data)[start + at];
    const int64_t value = x.dtype == DType::kUInt8 ? static_cast<const uint8_t*>(x.data)[start + at]
                                                   : static_cast<const int32_t*>(x.data)[start + at];
    return position ? value * (int64_t{1} << 32) + (fold == Fold::kMax ? INT32_MAX - at : at) : value;
  }

  template <class L>
  BERTH_KERNEL void run(int64_t index) const {
    const int64_t start = index / pieces * length;
    const int64_t first = index % pieces * piece_length;
    const int64_t end = length - first < piece_length ? length : first + piece_length;
    int64_t result = fold == Fold::kSum ? 0 : term(start, first);
    for (int64_t at = first; at < end; ++at) {
      const int64_t value = term(start, at);
      const auto sum = static_cast<int64_t>(static_cast<uint64_t>(result) + static_cast<uint64_t>(value));
      result = fold == Fold::kSum ? sum : (value > result) == (fold == Fold::kMax) ? value : result;
    }
    if (pieces > 1 || x.dtype == DType::kInt64) {
      static_cast<int64_t*>(out)[index] = result;
      return;
    }
    if (position) result = fold == Fold::kMax ? INT32_MAX - (result & INT32_MAX) : result & INT32_MAX;
    if (result < INT32_MIN || result > INT32_MAX) overflow.report(0);
    static_cast<int32_t*>(out)[index] = static_cast<int32_t>(result);
  }
};

BERTH_KERNEL_FAMILY(ReductionKernels, SumRows, AddParts, FoldAlongRows, FoldDownColumns, FoldIntegers);

}  // namespace berth::kernels

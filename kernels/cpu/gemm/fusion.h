// How a product takes on the work before and after it, while the values are in the cache.
#pragma once

#include "kernels/cpu/gemm/packing.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd/prefetcher.h"

namespace berth::kernels::cpu {

// A float32 or bfloat16 operand that is computed as it is read. Thread-safe.
class ComputedMatrix {
 public:
  static constexpr int64_t kMaxCols = 2048;

  virtual ~ComputedMatrix() = default;

  // `to` has the operand's dtype, and starts with the region's first element.
  virtual void write(const Region& region, const Matrix& to) const = 0;
  virtual void prefetch(const Region& region, Prefetcher& prefetcher) const = 0;
};

// The words of an operand, from some row and column on. If it is `computed`, `words` only says what they are like.
struct Source {
  Words words;
  const ComputedMatrix* computed = nullptr;
  bool pairs_cols = false;  // Whether `words` came from Words::pairing_cols().
  int64_t row = 0;
  int64_t col = 0;

  Source from(int64_t rows, int64_t cols) const { return {words, computed, pairs_cols, row + rows, col + cols}; }
  void copy(int64_t rows, int64_t cols, float* to, int64_t to_pitch) const;
  void prefetch(int64_t rows, int64_t cols, Prefetcher& prefetcher) const;
};

// Takes each part of a result as soon as it is complete. The rows are cut into bands in a way that does not
// depend on the number of threads. Threads may share a band by its columns, which they cut at whole packets.
class Epilogue {
 public:
  virtual ~Epilogue() = default;

  // If not, take() may get a band in any pieces.
  virtual bool needs_whole_bands() const { return true; }
  // Called first, also when the scratch memory is only measured.
  virtual void reserve(int64_t bands, Scratch& scratch) = 0;
  virtual void prefetch(const Region& region, Prefetcher& prefetcher) const = 0;
  virtual void take(int64_t band, const Region& region) const = 0;
};

// Memory in which packed weights outlast a call.
struct PackedWeights {
  float* data = nullptr;
  bool is_filled = false;
  int64_t size = 0;  // The kernel sets this, also when the scratch memory is only measured.
};

// All are optional. `input` takes the place of the left operand, or of a convolution's images.
struct Fusion {
  const ComputedMatrix* input = nullptr;
  Epilogue* epilogue = nullptr;
  PackedWeights* packed = nullptr;  // Only for a product that packs its right operand in one piece.

  // The memory for the packed right operand, and whether the kernel has to fill it.
  float* take_packed(int64_t size, Scratch& scratch) const {
    if (packed == nullptr) return scratch.take<float>(size);
    packed->size = size;
    return packed->data;
  }
  bool must_pack() const { return packed == nullptr || !packed->is_filled; }
};

}  // namespace berth::kernels::cpu

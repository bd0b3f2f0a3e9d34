// The thread body of a Row kernel whose rows stay in registers. See kernels/shared/rows.h.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cuda/kernels/thread_bodies.h"
#include "kernels/shared/rows.h"

namespace berth::kernels::cuda {

inline constexpr int kHeldVectors = 4;

template <FetchesRows K>
bool can_hold_rows(const K& kernel) {
  const auto fits = [](const Matrix& x) { return is_floating(x.buffer.dtype) && holds_vectors(x, x.buffer.dtype); };
  const auto matrices = kernel.fetched();
  return kernel.cols > 0 && kernel.cols % Lanes::kWidth == 0 &&
         kernel.cols <= int64_t{kMaxBlockThreads} * kHeldVectors * Lanes::kWidth &&
         std::all_of(matrices.begin(), matrices.end(), fits);
}

// Then its rows take half the registers, which lets more blocks run at once.
template <FetchesRows K>
bool has_only_16_bits(const K& kernel) {
  const auto matrices = kernel.fetched();
  return std::all_of(matrices.begin(), matrices.end(),
                     [](const Matrix& x) { return x.buffer.data == nullptr || size_of(x.buffer.dtype) == 2; });
}

// A group has as few threads as can hold its row, and a block has whole warps.
inline Geometry held_row_geometry(const RowKernel& kernel) {
  const auto vectors = static_cast<unsigned>(kernel.cols / Lanes::kWidth);
  // Eight adjacent vectors fill a line of the cache.
  const auto members = static_cast<int>(
      std::max(std::bit_ceil((vectors + kHeldVectors - 1) / kHeldVectors), std::min(std::bit_floor(vectors), 8U)));
  const auto rows = static_cast<unsigned>(std::min<int64_t>(kernel.rows, kMaxBlockThreads / members));
  const int groups = std::max(static_cast<int>(std::bit_ceil(rows)), kWarpThreads / members);
  return {.rows = kernel.rows,
          .tile_units = members,
          .tile_rows = groups,
          .row_blocks = static_cast<int>(std::min<int64_t>((kernel.rows + groups - 1) / groups, INT32_MAX)),
          .unit_blocks = 1};
}

// The first column of a thread's vector, and which of its vectors that is. The compiler knows the latter.
struct HeldColumn {
  int index;
  int slot;

  BERTH_KERNEL operator int64_t() const { return index; }  // NOLINT(google-explicit-constructor)
};

// A thread's part of a row, as memory holds it. Nothing waits for a load until its value is asked for, so all the loads
// of all operands are in flight together, whatever their dtypes.
template <bool kOnly16Bits>
struct FetchedRow {
  StoredBFloat16 first[kHeldVectors] = {};
  StoredBFloat16 second[kHeldVectors] = {};  // Float32 needs both.
  DType dtype = DType::kFloat32;

  BERTH_KERNEL Lanes operator()(Lanes /*lane*/, HeldColumn col) const {
    const StoredBFloat16& low = first[col.slot];
    if (dtype == DType::kBFloat16) return low.lanes();
    if (kOnly16Bits || dtype == DType::kFloat16)
      return StoredFloat16{{low.words[0], low.words[1], low.words[2], low.words[3]}}.lanes();
    return generate<Lanes>([&](int i) { return from_bits(i < 4 ? low.words[i % 4] : second[col.slot].words[i % 4]); });
  }
};

struct KeptRow {
  Lanes values[kHeldVectors] = {};

  BERTH_KERNEL Lanes operator()(Lanes /*lane*/, HeldColumn col) const { return values[col.slot]; }
};

// As ThreadGroup, but that it cannot agree().
template <class Thread, bool kOnly16Bits>
struct HoldingGroup {
  static constexpr int kVectors = kHeldVectors;

  const Thread& thread;
  int members;
  int cols;  // Zero in an idle group.

  BERTH_KERNEL bool leads() const { return cols > 0 && thread.unit == 0; }

  template <class Step>
  BERTH_KERNEL void for_each(int64_t count, const Step& step) const {
    const int end = count < cols ? static_cast<int>(count) : cols;
    BERTH_UNROLL for (int slot = 0; slot < kVectors; ++slot) {
      const int col = (slot * members + thread.unit) * Lanes::kWidth;
      if (col < end) step(Lanes(), HeldColumn{col, slot});
    }
  }

  BERTH_KERNEL FetchedRow<kOnly16Bits> fetch(const Matrix& matrix, int64_t row, bool wanted) const {
    FetchedRow<kOnly16Bits> fetched;
    fetched.dtype = matrix.buffer.dtype;
    // In units of 16 bits.
    const int size = !kOnly16Bits && fetched.dtype == DType::kFloat32 ? 2 : 1;
    const int64_t start = row * matrix.pitch * size;
    for_each(wanted ? cols : 0, [&](Lanes /*lane*/, HeldColumn col) {
      const StoredBFloat16* const from = &StoredBFloat16::at(matrix.buffer.data, start + int64_t{col.index} * size);
      fetched.first[col.slot] = from[0];
      if (size == 2) fetched.second[col.slot] = from[1];
    });
    return fetched;
  }

  template <class Term>
  BERTH_KERNEL KeptRow keep(const Term& term) const {
    KeptRow row;
    for_each(cols, [&](Lanes lane, HeldColumn col) { row.values[col.slot] = term(lane, col); });
    return row;
  }

  template <class Combine, class Term>
  BERTH_KERNEL float fold(int64_t count, float identity, const Combine& combine, const Term& term) const {
    Lanes lanes(identity);
    for_each(count, [&](Lanes lane, HeldColumn col) { lanes = combine(lanes, term(lane, col)); });
    BERTH_UNROLL for (int i = Lanes::kWidth - 1; i > 0; --i) {
      lanes.lane[i & (i - 1)] = combine(lanes.lane[i & (i - 1)], lanes.lane[i]);
    }
    float own = lanes.lane[0];
    // Both partners combine in the same order, so all get the same bits.
    BERTH_UNROLL for (int mask = 1; mask < kWarpThreads; mask *= 2) {
      if (mask >= members) break;
      const float other = exchange(own, mask);
      own = (thread.unit & mask) == 0 ? combine(own, other) : combine(other, own);
    }
    if (members <= kWarpThreads) return own;
    const int warps = members / kWarpThreads;
    float* const slots = thread.shared + thread.row * warps;
    if (thread.unit % kWarpThreads == 0) slots[thread.unit / kWarpThreads] = own;
    thread.barrier();
    own = slots[0];
    BERTH_KEEP_LOOP for (int i = 1; i < warps; ++i) own = combine(own, slots[i]);
    thread.barrier();
    return own;
  }

 private:
  // The value of the thread whose number differs from this one's in the bits of `mask`.
  BERTH_KERNEL float exchange(float own, int mask) const {
#ifdef __CUDA_ARCH__
    return __shfl_xor_sync(~0U, own, mask);
#else
    float* const slots = thread.shared + kMaxBlockThreads + thread.row * members;
    slots[thread.unit] = own;
    thread.barrier();
    const float other = slots[thread.unit ^ mask];
    thread.barrier();
    return other;
#endif
  }
};

template <bool kOnly16Bits, class K, class Thread>
BERTH_KERNEL void held_row_body(const K& kernel, const Geometry& grid, const Thread& thread) {
  const Walk rows = rows_of(thread, grid);
  BERTH_KEEP_LOOP for (int64_t row = rows.first; row - thread.row < grid.rows; row += rows.step) {
    const bool idle = row >= grid.rows;
    kernel.run(idle ? grid.rows - 1 : row,
               HoldingGroup<Thread, kOnly16Bits>{thread, grid.tile_units, idle ? 0 : static_cast<int>(kernel.cols)});
  }
}

}  // namespace berth::kernels::cuda

// A stable sort of rows, which may keep only the first few of each.
//
// An element's key is its value, as bits in the wanted order, above its position. So no two keys of a row are equal,
// and every way of sorting them gives one result. SortRuns sorts a run of each row on one thread: a whole row on a CPU,
// and 16 elements on a GPU. MergeRuns then joins several runs into one, with a thread for each key.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/shared/kernel.h"

namespace berth::kernels {

// The sorted keys of rows of `length` elements, as [rows, count, pitch]. Each run stands for `span` elements, and holds
// the first `pitch` of their keys.
struct SortedRuns {
  uint64_t* keys = nullptr;
  int64_t length = 0;
  int64_t span = 0;
  int64_t count = 0;
  int64_t pitch = 0;
  // Only for the last runs, which are whole rows: int32 [rows, pitch], for the positions in the first `pitch` keys.
  int32_t* positions = nullptr;

  BERTH_KERNEL int64_t size(int64_t run) const { return length - run * span < pitch ? length - run * span : pitch; }
  BERTH_KERNEL void put(int64_t at, uint64_t key) const {
    if (positions != nullptr) {
      positions[at] = static_cast<int32_t>(key & UINT32_MAX);
    } else {
      keys[at] = key;
    }
  }
};

// It has a row, of one column, for each run.
struct SortRuns : RowKernel {
  static constexpr int kShortRun = 16;

  Buffer x;                  // Packed, in any dtype but int64.
  bool is_unsigned = false;  // For int32.
  bool descending = false;
  SortedRuns out;
  // The rest is for runs longer than kShortRun, which only a host thread takes. Each task has `runs_per_task` of them,
  // and room in `work` for twice a run's span, or if `selects`, for its pitch.
  int64_t runs = 0;
  int64_t runs_per_task = 1;
  bool selects = false;
  uint64_t* work = nullptr;

  // NaN is above all else, and the two zeros are equal.
  static BERTH_KERNEL uint32_t ordered(float value) {
    const uint32_t bits = bits_of(value + 0.0F);
    const uint32_t sorted = bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000);
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? UINT32_MAX : sorted;
  }

  // Calls use(order), where order(i) is the high half of the key of the element `start + i`.
  template <class Use>
  BERTH_KERNEL void with_order(int64_t start, const Use& use) const {
    const uint32_t flip = descending ? UINT32_MAX : 0;
    if (x.dtype == DType::kFloat32) {
      use([from = static_cast<const float*>(x.data) + start, flip](int64_t i) { return ordered(from[i]) ^ flip; });
    } else if (x.dtype == DType::kInt32) {
      const uint32_t change = is_unsigned ? flip : flip ^ 0x80000000;
      use([from = static_cast<const uint32_t*>(x.data) + start, change](int64_t i) { return from[i] ^ change; });
    } else {
      use([from = x, start, flip](int64_t i) { return ordered(load<float>(from, start + i)) ^ flip; });
    }
  }

  static BERTH_KERNEL uint64_t key_of(uint32_t order, int64_t position) {
    return uint64_t{order} << 32 | static_cast<uint64_t>(position);
  }

  // A key's place is the number of smaller ones. That needs no branch, and keeps the keys in registers.
  template <class Order>
  BERTH_KERNEL void count_ranks(const Order& order, int64_t first, int64_t size, int64_t to) const {
    uint64_t keys[kShortRun];
    BERTH_UNROLL for (int i = 0; i < kShortRun; ++i) keys[i] = i < size ? key_of(order(i), first + i) : UINT64_MAX;
    BERTH_UNROLL for (int i = 0; i < kShortRun; ++i) {
      if (i >= size) break;
      int64_t rank = 0;
      for (int other = 0; other < kShortRun; ++other) rank += keys[other] < keys[i] ? 1 : 0;
      if (rank < out.pitch) out.put(to + rank, keys[i]);
    }
  }

#ifndef __CUDA_ARCH__
  // Keeps the best keys in a heap. Soon few blocks of elements have one that gets in.
  template <class Order>
  void select(const Order& order, int64_t size, uint64_t* heap) const {
    const int64_t kept = out.pitch;
    for (int64_t i = 0; i < kept; ++i) heap[i] = key_of(order(i), i);
    std::make_heap(heap, heap + kept);
    const auto offer = [&](int64_t i) {
      const uint64_t key = key_of(order(i), i);
      if (key > heap[0]) return;
      int64_t hole = 0;
      for (int64_t child = 1; child < kept; child = 2 * hole + 1) {
        child += child + 1 < kept && heap[child + 1] > heap[child] ? 1 : 0;
        if (heap[child] < key) break;
        heap[hole] = heap[child];
        hole = child;
      }
      heap[hole] = key;
    };
    constexpr int kBlock = 16;
    int64_t next = kept;
    for (; next + kBlock <= size; next += kBlock) {
      const auto worst = static_cast<uint32_t>(heap[0] >> 32);
      uint32_t better = 0;
      for (int i = 0; i < kBlock; ++i) better |= order(next + i) < worst ? kBitOf[i] : 0;
      for (; better != 0; better &= better - 1) offer(next + __builtin_ctz(better));
    }
    for (; next < size; ++next) offer(next);
    std::sort(heap, heap + kept);
  }
  static constexpr uint32_t kBitOf[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};

  // A radix sort by the bytes of the keys' high halves. Returns the half of `memory` that has the result.
  template <class Order>
  static const uint64_t* sort_by_bytes(const Order& order, int64_t size, uint64_t* memory) {
    uint64_t* from = memory;
    uint64_t* to = memory + size;
    for (int64_t i = 0; i < size; ++i) from[i] = key_of(order(i), i);
    if (size <= 4 * kShortRun) {
      std::sort(from, from + size);
      return from;
    }
    uint32_t starts[4][256] = {};
    for (int64_t i = 0; i < size; ++i) {
      BERTH_UNROLL for (int byte = 0; byte < 4; ++byte)++ starts[byte][from[i] >> (32 + 8 * byte) & 255];
    }
    for (int byte = 0; byte < 4; ++byte) {
      const int shift = 32 + 8 * byte;
      if (starts[byte][from[0] >> shift & 255] == size) continue;
      uint32_t total = 0;
      for (uint32_t& start : starts[byte]) total += std::exchange(start, total);
      for (int64_t i = 0; i < size; ++i) to[starts[byte][from[i] >> shift & 255]++] = from[i];
      std::swap(from, to);
    }
    return from;
  }
#endif

  template <class ThreadGroup>
  BERTH_KERNEL void run(int64_t task, const ThreadGroup& group) const {
    if (!group.leads()) return;
    if (out.span <= kShortRun) {
      const int64_t row = task / out.count;
      const int64_t first = (task - row * out.count) * out.span;
      const int64_t size = out.length - first < out.span ? out.length - first : out.span;
      return with_order(row * out.length + first,
                        [&](const auto& order) { count_ranks(order, first, size, task * out.pitch); });
    }
#ifndef __CUDA_ARCH__
    uint64_t* memory = work + task * (selects ? out.pitch : 2 * out.span);
    for (int64_t row = task * runs_per_task; row < std::min((task + 1) * runs_per_task, runs); ++row) {
      const uint64_t* keys = memory;
      with_order(row * out.length, [&](const auto& order) {
        if (selects) return select(order, out.length, memory);
        keys = sort_by_bytes(order, out.length, memory);
      });
      for (int64_t i = 0; i < out.pitch; ++i) out.put(row * out.pitch + i, keys[i]);
    }
#endif
  }
};

// It has an index for each slot of `in`. A key's place is the number of smaller ones in the runs that are joined.
struct MergeRuns : IndexedKernel {
  static constexpr int kWays = 8;

  SortedRuns in;
  SortedRuns out;

  template <class L>
  BERTH_KERNEL void run(int64_t index) const {
    const int64_t row = index / in.pitch / in.count;
    const int64_t own = index / in.pitch - row * in.count;
    int64_t rank = index % in.pitch;
    if (rank >= in.size(own)) return;
    const uint64_t key = in.keys[index];
    const int64_t first = own / kWays * kWays;
    BERTH_KEEP_LOOP for (int64_t other = first; other < first + kWays && other < in.count; ++other) {
      if (other == own) continue;
      const uint64_t* const keys = in.keys + (row * in.count + other) * in.pitch;
      int64_t below = 0;
      for (int64_t left = in.size(other) + 1; left > 1; left -= left / 2) {
        below += keys[below + left / 2 - 1] < key ? left / 2 : 0;
      }
      rank += below;
      if (rank >= out.pitch) return;
    }
    out.put((row * out.count + own / kWays) * out.pitch + rank, key);
  }
};

BERTH_KERNEL_FAMILY(SortKernels, SortRuns, MergeRuns);

}  // namespace berth::kernels

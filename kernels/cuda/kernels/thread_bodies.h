// What one GPU thread does for each kind of shared kernel. `Thread` gives its place in the grid (`unit`, `row`,
// `unit_block`, `row_block`), its block's `shared` memory and a `barrier()`; the tests supply one that runs on the
// host.
#pragma once

#include "kernels/cuda/kernels/grid_sync.h"
#include "kernels/cuda/kernels/layout.h"

namespace berth::kernels::cuda {

template <class K>
inline constexpr int kSumsAtOnce = K::kSums < 3 ? K::kSums : 3;

// The floats of shared memory that hold kCount values of one thread. An odd number spreads threads over the banks.
template <int kCount>
inline constexpr int kSlotFloats = kCount | 1;

// The floats of shared memory that each kind of block needs.
inline constexpr int kRowFloats = kMaxBlockThreads * sizeof(uint64_t) / sizeof(float);
template <class K>
inline constexpr int kPartialSumsFloats = (kMaxBlockThreads * kSlotFloats<Lanes::kWidth * kSumsAtOnce<K>>);
template <class K>
inline constexpr int kSumsFloats = kPartialSumsFloats<K> + 1;
template <class K>
inline constexpr int kTotalSumsFloats = (kMaxBlockThreads * kSlotFloats<K::kSums>);

// Threads that combine values take this many each between two barriers.
inline constexpr int kRadix = 16;

// The indices first, first + step and so on.
struct Walk {
  int64_t first;
  int64_t step;
};

template <class Thread>
BERTH_KERNEL Walk rows_of(const Thread& thread, const Geometry& grid) {
  return {int64_t{thread.row_block} * grid.tile_rows + thread.row, int64_t{grid.row_blocks} * grid.tile_rows};
}

// The first unit of each of a block's tiles, which is the same for all its threads.
template <class Thread>
BERTH_KERNEL Walk tiles_of(const Thread& thread, const Geometry& grid) {
  return {int64_t{thread.unit_block} * grid.tile_units, int64_t{grid.unit_blocks} * grid.tile_units};
}

BERTH_KERNEL int64_t first_col(const Geometry& grid, int64_t unit) {
  return unit < grid.vectors ? unit * Lanes::kWidth : unit + grid.vectors * (Lanes::kWidth - 1);
}

template <class Layout>
struct PlaceInRegisters {
  const Layout* inputs;
  const Lanes* constants;

  BERTH_KERNEL Lanes input(int i) const { return inputs[i].lanes(); }
  BERTH_KERNEL Lanes constant(int i) const { return constants[i]; }
};

// Calls use(row, place) for a thread's rows of one vector of columns, fetching `grid.depth` of them at once. They are
// taken from the last to the first if `kUpward`.
template <class Layout, bool kUpward, class S, class Thread, class Use>
BERTH_KERNEL void sweep_rows(const S& sweep, int64_t col, const Geometry& grid, const Thread& thread, const Use& use) {
  const int height = grid.depth * grid.tile_rows;
  int64_t first = int64_t{thread.row_block} * height + thread.row;
  if (first >= grid.rows) return;
  const auto for_rows = [&](const auto& step) {
    const int room = grid.rows - first < height ? static_cast<int>(grid.rows - first) : height;
    BERTH_UNROLL for (int d = 0; d < kMaxDepth; ++d) {
      const int64_t row = first + d * grid.tile_rows;
      if (d == 0 || d * grid.tile_rows < room) step(d, kUpward ? grid.rows - 1 - row : row);
    }
  };
  Layout fetched[kMaxDepth][S::kInputs] = {};
  const auto fetch = [&](int d, int64_t row) {
    BERTH_UNROLL for (int i = 0; i < S::kInputs; ++i) {
      if (i == 0 || sweep.inputs[i]->buffer.data != nullptr) fetched[d][i] = Layout::at(*sweep.inputs[i], row, col);
    }
  };

  for_rows(fetch);
  Lanes constants[S::kConstants + 1];
  BERTH_UNROLL for (int i = 0; i != S::kConstants; ++i) {
    const Buffer& buffer = sweep.constants[i].buffer;
    const int64_t at = sweep.constants[i].first + col;
    constants[i] = buffer.dtype == DType::kFloat32 ? StoredFloat32::at(buffer.data, at).lanes()
                                                   : Layout::at(buffer.data, at).lanes();
  }
  for (;;) {
    for_rows([&](int d, int64_t row) { use(row, PlaceInRegisters<Layout>{fetched[d], constants}); });
    first += int64_t{grid.row_blocks} * height;
    if (first >= grid.rows) return;
    for_rows(fetch);
  }
}

// These two let NormSum and NormResultGradient store their second results.

template <class Layout, class K>
BERTH_KERNEL void store_copy([[maybe_unused]] const K& kernel, [[maybe_unused]] int64_t row,
                             [[maybe_unused]] int64_t col, [[maybe_unused]] Lanes value) {
  if constexpr (std::is_same_v<K, NormSum>) {
    if (kernel.copy.buffer.data != nullptr) Layout::at(kernel.copy, row, col).assign(value);
  }
}

template <class Layout, class K, class Place>
BERTH_KERNEL void terms_in_registers(const K& kernel, const Place& place, [[maybe_unused]] int64_t row,
                                     [[maybe_unused]] int64_t col, Lanes (&terms)[K::kSums]) {
  if constexpr (std::is_same_v<K, NormResultGradient>) {
    Layout::at(kernel.out, row, col).assign(kernel.value_and_terms_at(place, terms));
  } else {
    kernel.terms_at(place, terms);
  }
}

// A thread's rows of one unit.
template <class K, class Thread>
BERTH_KERNEL void map_unit(AnyLayout /*layout*/, const K& kernel, int64_t unit, const Geometry& grid,
                           const Thread& thread) {
  const Walk rows = rows_of(thread, grid);
  BERTH_KEEP_LOOP for (int64_t row = rows.first; row < grid.rows; row += rows.step) {
    if (!kTakesVectors<K> || unit >= grid.vectors) {
      kernel.template map<float>(kernel.locate(row), first_col(grid, unit));
    } else if constexpr (kTakesVectors<K>) {
      kernel.template map<Lanes>(kernel.locate(row), unit * Lanes::kWidth);
    }
  }
}

template <DType kDtype, DeclaresOperands K, class Thread>
BERTH_KERNEL void map_unit(Stored<kDtype> /*layout*/, const K& kernel, int64_t unit, const Geometry& grid,
                           const Thread& thread) {
  const auto sweep = kernel.sweep();
  const int64_t col = unit * Lanes::kWidth;
  sweep_rows<Stored<kDtype>, false>(sweep, col, grid, thread, [&](int64_t row, const auto& place) {
    const Lanes value = kernel.template value_at<Lanes>(place);
    Stored<kDtype>::at(*sweep.out, row, col).assign(value, sweep.accumulate);
    store_copy<Stored<kDtype>>(kernel, row, col, value);
  });
}

template <DType kDtype, NamesMatrices K, class Thread>
BERTH_KERNEL void map_unit(Stored<kDtype> /*layout*/, const K& kernel, int64_t unit, const Geometry& grid,
                           const Thread& thread) {
  const Walk rows = rows_of(thread, grid);
  BERTH_KEEP_LOOP for (int64_t row = rows.first; row < grid.rows; row += rows.step) {
    kernel.template map<Lanes, VectorAccess<Stored<kDtype>>>(kernel.locate(row), unit * Lanes::kWidth);
  }
}

// Images have fewer than 2^31 pixels, so the grid has a thread for each strip.
template <DType kDtype, OnStrips K, class Thread>
BERTH_KERNEL void map_unit(Stored<kDtype> /*layout*/, const K& kernel, int64_t unit, const Geometry& grid,
                           const Thread& thread) {
  const int64_t row = rows_of(thread, grid).first;
  if (row < grid.rows) kernel.template map_strip<Stored<kDtype>>(row, unit * Lanes::kWidth);
}

template <class Layout, class K, class Thread>
BERTH_KERNEL void map_body(const K& kernel, const Geometry& grid, const Thread& thread) {
  const Walk tiles = tiles_of(thread, grid);
  for (int64_t unit = tiles.first + thread.unit; unit < grid.units; unit += tiles.step) {
    map_unit(Layout(), kernel, unit, grid, thread);
    // With any other layout the grid has a thread for each unit, and the loop would only cost registers.
    if (!std::is_same_v<Layout, AnyLayout>) break;
  }
}

// The threads of one row of a block. A group past the last row is idle: it writes nothing, but keeps the barriers.
template <class Thread>
struct ThreadGroup {
  const Thread& thread;
  int members;
  bool idle;

  BERTH_KERNEL int member() const { return thread.unit; }
  BERTH_KERNEL int size() const { return members; }
  BERTH_KERNEL bool leads() const { return !idle && thread.unit == 0; }

  template <class Step>
  BERTH_KERNEL void for_each(int64_t count, const Step& step) const {
    if (idle) return;
    const int64_t whole = count / Lanes::kWidth * Lanes::kWidth;
    for (int64_t col = thread.unit * Lanes::kWidth; col < whole; col += members * Lanes::kWidth) step(Lanes(), col);
    for (int64_t col = whole + thread.unit; col < count; col += members) step(0.0F, col);
  }

  template <class Combine, class Term>
  BERTH_KERNEL float fold(int64_t count, float identity, const Combine& combine, const Term& term) const {
    Lanes lanes(identity);
    float own = identity;
    for_each(count, [&]<class L>(L lane, int64_t col) {
      if constexpr (kWidth<L> == 1) {
        own = combine(own, term(lane, col));
      } else {
        lanes = combine(lanes, term(lane, col));
      }
    });
    for (const float each : lanes.lane) own = combine(own, each);
    return among_members(own, combine);
  }

  template <class Combine>
  BERTH_KERNEL uint64_t agree(uint64_t own, const Combine& combine) const {
    return among_members(own, combine);
  }

 private:
  template <class T, class Combine>
  BERTH_KERNEL T among_members(T own, const Combine& combine) const {
    static_assert(kRadix * kRadix >= kMaxBlockThreads);
    if (members == 1) return own;
    T* slots = reinterpret_cast<T*>(thread.shared) + thread.row * members;
    slots[thread.unit] = own;
    thread.barrier();
    if (members > kRadix) {
      if (thread.unit < kRadix) {
        for (int i = thread.unit + kRadix; i < members; i += kRadix) own = combine(own, slots[i]);
        slots[thread.unit] = own;
      }
      thread.barrier();
    }
    T result = slots[0];
    for (int i = 1; i < members && i < kRadix; ++i) result = combine(result, slots[i]);
    thread.barrier();
    return result;
  }
};

template <class K, class Thread>
BERTH_KERNEL void row_body(const K& kernel, const Geometry& grid, const Thread& thread) {
  const Walk rows = rows_of(thread, grid);
  for (int64_t row = rows.first; row - thread.row < grid.rows; row += rows.step) {
    const bool idle = row >= grid.rows;
    kernel.run(idle ? grid.rows - 1 : row, ThreadGroup<Thread>{thread, grid.tile_units, idle});
  }
}

template <class K, class Thread>
BERTH_KERNEL void indexed_body(const K& kernel, const Geometry& grid, const Thread& thread) {
  const Walk tiles = tiles_of(thread, grid);
  for (int64_t index = tiles.first + thread.unit; index < grid.units; index += tiles.step) {
    kernel.template run<Lanes>(index);
  }
}

// Adds value(0) to value(kCount - 1) over the rows of the tile, pairwise. Every thread of the block must call it, and
// those of row 0 get the sums. After the last barrier a thread reads only its own slot, so calls may follow one
// another.
template <int kCount, class Thread, class Value>
BERTH_KERNEL const float* add_over_tile(const Geometry& grid, const Thread& thread, const Value& value) {
  constexpr int kSlot = kSlotFloats<kCount>;
  const int own = thread.row * grid.tile_units + thread.unit;
  const int width = grid.tile_units * kSlot;
  float* slot = thread.shared + own * kSlot;
  BERTH_UNROLL for (int i = 0; i < kSlot; ++i) slot[i] = i < kCount ? value(i) : 0;
  for (int left = grid.tile_rows; left > 1;) {
    const int kept = (left + kRadix - 1) / kRadix;
    thread.barrier();
    for (int at = own; at < kept * width; at += grid.tile_rows * grid.tile_units) {
      float terms[kRadix];
      BERTH_UNROLL for (int i = 0; i < kRadix; ++i) {
        const int from = at + i * kept * width;
        terms[i] = from < left * width ? thread.shared[from] : 0;
      }
      BERTH_UNROLL for (int i = kRadix - 1; i > 0; --i) terms[i & (i - 1)] += terms[i];
      thread.shared[at] = terms[0];
    }
    left = kept;
  }
  thread.barrier();
  return slot;
}

template <class L, class K>
BERTH_KERNEL void add_terms(const K& kernel, Walk rows, int64_t col, Lanes (&sums)[K::kSums]) {
  for (int64_t row = rows.first; row < kernel.rows; row += rows.step) {
    L terms[K::kSums];
    kernel.template terms<L>(row, col, terms);
    for (int s = 0; s < K::kSums; ++s) sums[s] = sums[s] + Lanes(terms[s]);
  }
}

// Adds the terms of a thread's rows of one unit.
template <class K, class Thread>
BERTH_KERNEL void sum_unit(AnyLayout /*layout*/, const K& kernel, int64_t unit, const Geometry& grid,
                           const Thread& thread, Lanes (&sums)[K::kSums]) {
  if (unit < grid.vectors) return add_terms<Lanes>(kernel, rows_of(thread, grid), first_col(grid, unit), sums);
  add_terms<float>(kernel, rows_of(thread, grid), first_col(grid, unit), sums);
}

// It starts with the last rows and ends with the first, which are those that the kernel before it has left in the cache
// and those that the next one wants.
template <DType kDtype, DeclaresOperands K, class Thread>
BERTH_KERNEL void sum_unit(Stored<kDtype> /*layout*/, const K& kernel, int64_t unit, const Geometry& grid,
                           const Thread& thread, Lanes (&sums)[K::kSums]) {
  const auto add = [&](int64_t row, const auto& place) {
    Lanes terms[K::kSums];
    terms_in_registers<Stored<kDtype>>(kernel, place, row, unit * Lanes::kWidth, terms);
    for (int s = 0; s < K::kSums; ++s) sums[s] = sums[s] + terms[s];
  };
  sweep_rows<Stored<kDtype>, true>(kernel.sweep(), unit * Lanes::kWidth, grid, thread, add);
}

template <DType kDtype, OnStrips K, class Thread>
BERTH_KERNEL void sum_unit(Stored<kDtype> /*layout*/, const K& kernel, int64_t unit, const Geometry& grid,
                           const Thread& thread, Lanes (&sums)[K::kSums]) {
  const Walk rows = rows_of(thread, grid);
  BERTH_KEEP_LOOP for (int64_t row = rows.first; row < grid.rows; row += rows.step) {
    kernel.template add_strip<Stored<kDtype>>(row, unit * Lanes::kWidth, sums);
  }
}

// In scratch memory, the sums of a row of blocks for one unit. A unit of one column fills only its first lanes.
template <class K>
BERTH_KERNEL StoredFloat32* parts_of(float* partials, const Geometry& grid, int64_t row_block, int64_t unit) {
  return &StoredFloat32::at(partials, 0) + (row_block * grid.units + unit) * K::kSums;
}

// Adds a thread's share of what the rows of blocks have left for one unit.
template <class K, class Thread>
BERTH_KERNEL void add_parts(float* partials, int64_t unit, const Geometry& grid, const Thread& thread,
                            Lanes (&sums)[K::kSums]) {
  constexpr int kAtOnce = K::kSums < 3 ? kMaxDepth : 2;
  BERTH_KEEP_LOOP for (int64_t first = thread.row; first < grid.row_blocks; first += kAtOnce * grid.tile_rows) {
    StoredFloat32 fetched[kAtOnce][K::kSums] = {};
    BERTH_UNROLL for (int d = 0; d < kAtOnce; ++d) {
      const int64_t row_block = first + d * grid.tile_rows;
      if (row_block >= grid.row_blocks) continue;
      BERTH_UNROLL for (int s = 0; s < K::kSums; ++s) fetched[d][s] = parts_of<K>(partials, grid, row_block, unit)[s];
    }
    BERTH_UNROLL for (int d = 0; d < kAtOnce; ++d) {
      BERTH_UNROLL for (int s = 0; s < K::kSums; ++s) sums[s] = sums[s] + fetched[d][s].lanes();
    }
  }
}

// Adds the threads' sums over a tile. Then a thread takes each column, and either finishes it or leaves its sums in
// scratch memory.
template <class K, class Thread>
BERTH_KERNEL void write_tile(const K& kernel, const Geometry& grid, int64_t tile, const Lanes (&sums)[K::kSums],
                             bool finishes, float* partials, const Thread& thread) {
  constexpr int kCount = K::kSums * Lanes::kWidth;
  add_over_tile<kCount>(grid, thread, [&](int i) { return sums[i / Lanes::kWidth].lane[i % Lanes::kWidth]; });
  const int own = thread.row * grid.tile_units + thread.unit;
  BERTH_KEEP_LOOP for (int at = own; at < grid.tile_units * Lanes::kWidth; at += grid.tile_rows * grid.tile_units) {
    const int64_t unit = tile + at / Lanes::kWidth;
    const int lane = at % Lanes::kWidth;
    if (unit >= grid.units) break;
    const float* slot = thread.shared + at / Lanes::kWidth * kSlotFloats<kCount>;
    float column[K::kSums];
    BERTH_UNROLL for (int s = 0; s < K::kSums; ++s) column[s] = slot[s * Lanes::kWidth + lane];
    if (!finishes) {
      StoredFloat32* parts = parts_of<K>(partials, grid, thread.row_block, unit);
      BERTH_UNROLL for (int s = 0; s < K::kSums; ++s) parts[s].words[lane] = column[s];
    } else if (lane == 0 || unit < grid.vectors) {
      kernel.finish(first_col(grid, unit) + lane, column);
    }
  }
  thread.barrier();
}

// A whole reduction. Of the blocks that share some columns, the last to end adds up the parts. It takes them in the
// order of the blocks' numbers, so it does not matter which one that is.
template <class Layout, class K, class Thread>
BERTH_KERNEL void sums_body(const K& kernel, const Geometry& grid, float* partials, unsigned* tickets,
                            const Thread& thread) {
  static_assert(sums_in_one_launch(K::kSums));
  const Walk tiles = tiles_of(thread, grid);
  BERTH_KEEP_LOOP for (bool has_parts = false;; has_parts = true) {
    const bool finishes = has_parts || grid.row_blocks == 1;
    BERTH_KEEP_LOOP for (int64_t tile = tiles.first; tile < grid.units; tile += tiles.step) {
      const int64_t unit = tile + thread.unit;
      Lanes sums[K::kSums] = {};
      if (unit < grid.units && has_parts) add_parts<K>(partials, unit, grid, thread, sums);
      if (unit < grid.units && !has_parts) sum_unit(Layout(), kernel, unit, grid, thread, sums);
      write_tile(kernel, grid, tile, sums, finishes, partials, thread);
    }
    if (finishes) return;
    float& is_last = thread.shared[kPartialSumsFloats<K>];
    if (thread.row == 0 && thread.unit == 0)
      is_last = arrives_last(tickets + thread.unit_block, grid.row_blocks) ? 1 : 0;
    thread.barrier();
    if (is_last == 0) return;
  }
}

// The two launches of a reduction with many sums, whose parts are too much for one block to add.
template <class Layout, class K, class Thread>
BERTH_KERNEL void partial_sums_body(const K& kernel, const Geometry& grid, float* partials, const Thread& thread) {
  constexpr int kAtOnce = kSumsAtOnce<K>;
  static_assert(K::kSums % kAtOnce == 0);
  const Walk tiles = tiles_of(thread, grid);
  for (int64_t tile = tiles.first; tile < grid.units; tile += tiles.step) {
    const int64_t unit = tile + thread.unit;
    Lanes sums[K::kSums] = {};
    if (unit < grid.units) sum_unit(Layout(), kernel, unit, grid, thread, sums);
    BERTH_UNROLL for (int first = 0; first < K::kSums; first += kAtOnce) {
      const float* added = add_over_tile<kAtOnce * Lanes::kWidth>(
          grid, thread, [&](int i) { return sums[first + i / Lanes::kWidth].lane[i % Lanes::kWidth]; });
      if (thread.row != 0 || unit >= grid.units) continue;
      for (int s = 0; s < kAtOnce; ++s) {
        float* to = partials + (int64_t{thread.row_block} * K::kSums + first + s) * kernel.cols + first_col(grid, unit);
        for (int i = 0; i < Lanes::kWidth; ++i) {
          if (i == 0 || unit < grid.vectors) to[i] = added[s * Lanes::kWidth + i];
        }
      }
    }
  }
}

template <class K, class Thread>
BERTH_KERNEL void total_sums_body(const K& kernel, const Geometry& grid, const float* partials, const Thread& thread) {
  const Walk tiles = tiles_of(thread, grid);
  for (int64_t tile = tiles.first; tile < grid.units; tile += tiles.step) {
    const int64_t col = tile + thread.unit;
    float sums[K::kSums] = {};
    for (int64_t first = thread.row; first < grid.rows && col < grid.units; first += kMaxDepth * grid.tile_rows) {
      BERTH_UNROLL for (int d = 0; d < kMaxDepth; ++d) {
        const int64_t row = first + d * grid.tile_rows;
        for (int s = 0; s < K::kSums; ++s) {
          sums[s] += row < grid.rows ? partials[(row * K::kSums + s) * kernel.cols + col] : 0;
        }
      }
    }
    const float* added = add_over_tile<K::kSums>(grid, thread, [&](int s) { return sums[s]; });
    if (thread.row != 0 || col >= grid.units) continue;
    for (int s = 0; s < K::kSums; ++s) sums[s] = added[s];
    kernel.finish(col, sums);
  }
}

}  // namespace berth::kernels::cuda

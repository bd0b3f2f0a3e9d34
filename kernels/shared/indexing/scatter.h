// Writes or adds packed source[outer, count, inner] to packed target[outer, size, inner], at indices along the middle
// axis. Nothing is atomic, and an index that is out of range is passed over.
//
// ScatterInOrder gives a thread all the indices of some columns, which suits a CPU, and a GPU if there are few. For
// many, a GPU sorts the indices, and ScatterSorted adds each run of equal ones as a tree.
#pragma once

#include "kernels/shared/indexing/indexing.h"

namespace berth::kernels {

struct ScatterOperands {
  Buffer target;
  Buffer source;
  // Adding takes a float32 target and a floating source, or two of int64. Writing takes one dtype of any kind.
  bool add = false;
  int64_t size = 0;
  int64_t count = 0;
  int64_t inner = 0;
  // [1 or outer, count, 1 or inner]
  const int32_t* indices = nullptr;
  bool index_per_outer = false;
  bool index_per_column = false;
  int64_t skipped = -1;  // An index that is passed over too.
  // Optional, for adding floats: one for each index, which does not differ by column. 2^shift adjacent indices then
  // share a row of the source, which has that many times fewer.
  const float* weights = nullptr;
  int shift = 0;

  BERTH_KERNEL bool takes(int32_t index) const { return is_below(index, size) && index != skipped; }
  BERTH_KERNEL int64_t source_row(int64_t outer, int64_t i) const { return (outer * count + i) >> shift; }
  BERTH_KERNEL float weight(int64_t outer, int64_t i) const {
    return weights != nullptr ? weights[index_per_outer ? outer * count + i : i] : 1;
  }

  // Calls use(target, source), with unsigned pointers of the elements' size.
  template <class Use>
  BERTH_KERNEL void with_bits(const Use& use) const {
    const auto as = [&]<class T>(T /*type*/) { use(static_cast<T*>(target.data), static_cast<const T*>(source.data)); };
    if (target.dtype == DType::kFloat32 || target.dtype == DType::kInt32) return as(uint32_t());
    if (target.dtype == DType::kInt64) return as(uint64_t());
    if (target.dtype == DType::kUInt8) return as(uint8_t());
    as(uint16_t());
  }
};

// It has a row, of one column, for each task. A task has one outer index, `width` columns, and the indices that leave
// one remainder by `shards`. So no two tasks write one element.
struct ScatterInOrder : RowKernel {
  ScatterOperands in;
  int64_t width = 1;
  int64_t strips = 1;  // Of that width.
  int64_t shards = 1;  // A power of two, and one if the indices differ by column.

  // Calls move(to, from, columns, i) for each stretch of adjacent elements, in the order of the indices.
  template <class Move>
  BERTH_KERNEL void for_stretches(int64_t outer, int64_t left, int64_t shard, const Move& move) const {
    const int64_t columns = in.inner - left < width ? in.inner - left : width;
    const int64_t pitch = in.index_per_column ? in.inner : 1;
    const int32_t* indices = in.indices + (in.index_per_outer ? outer * in.count * pitch : 0);
    const int64_t start = outer * in.size * in.inner + left;
    if (in.inner == 1) {
      for (int64_t i = 0; i < in.count; ++i) {
        if (in.takes(indices[i])) move(start + indices[i], in.source_row(outer, i), 1, i);
      }
      return;
    }
    for (int64_t i = 0; i < in.count; ++i, indices += pitch) {
      const int64_t from = in.source_row(outer, i) * in.inner + left;
      if (in.index_per_column) {
        for (int64_t col = 0; col < columns; ++col) {
          const int32_t index = indices[left + col];
          if (in.takes(index)) move(start + index * in.inner + col, from + col, 1, i);
        }
      } else if ((*indices & (shards - 1)) == shard && in.takes(*indices)) {
        move(start + *indices * in.inner, from, columns, i);
      }
    }
  }

  template <class ThreadGroup>
  BERTH_KERNEL void run(int64_t task, const ThreadGroup& group) const {
    if (!group.leads()) return;
    const bool is_whole = strips * shards == 1;
    const int64_t outer = is_whole ? task : task / (strips * shards);
    const int64_t left = is_whole ? 0 : task % strips * width;
    const int64_t shard = shards == 1 ? 0 : task / strips % shards;
    if (!in.add) {
      return in.with_bits([&]<class T>(T* target, const T* source) {
        for_stretches(outer, left, shard, [&](int64_t to, int64_t from, int64_t columns, int64_t /*i*/) {
          if (columns == 1) {
            target[to] = source[from];
          } else {
            memcpy(target + to, source + from, columns * sizeof(T));
          }
        });
      });
    }
    if (in.target.dtype == DType::kInt64) {
      return for_stretches(outer, left, shard, [&](int64_t to, int64_t from, int64_t columns, int64_t /*i*/) {
        for (int64_t col = 0; col < columns; ++col) {
          static_cast<uint64_t*>(in.target.data)[to + col] += static_cast<const uint64_t*>(in.source.data)[from + col];
        }
      });
    }
    auto* const target = static_cast<float*>(in.target.data);
    if (in.source.dtype == DType::kFloat32 && in.weights == nullptr && (in.inner == 1 || in.index_per_column)) {
      return for_stretches(outer, left, shard, [&](int64_t to, int64_t from, int64_t /*columns*/, int64_t /*i*/) {
        target[to] += static_cast<const float*>(in.source.data)[from];
      });
    }
    for_stretches(outer, left, shard, [&](int64_t to, int64_t from, int64_t columns, int64_t i) {
      const float weight = in.weight(outer, i);
      // The group is this thread alone.
      group.for_each(columns, [&]<class L>(L /*lane*/, int64_t col) {
        store(target, to + col, load<L>(target, to + col) + load<L>(in.source, from + col) * L(weight));
      });
    });
  }
};

// Its rows are [outer, count], in the sorted order of the indices, and its columns the inner axis.
//
// Adding takes a launch for each `step` of 1, kRadix, kRadix^2 and so on, below `count`. In each, the first place of a
// run of equal indices in a block of kRadix steps gathers the sums that the last launch left at the block's later
// steps. The run's first place adds to the target as soon as it has the whole run. Writing takes one launch.
struct ScatterSorted : MapKernel {
  static constexpr int64_t kRadix = 32;

  ScatterOperands in;  // Its indices are sorted, and [1 or outer, 1 or inner, count].
  // Where each was before. Without it, they are in their own order, and none repeats.
  const int32_t* order = nullptr;
  int64_t step = 1;
  Buffer partial;  // [outer, count, inner], in the target's dtype.

  // V is a lane or uint64_t. read(buffer, index, weight) and write(buffer, index, value) take it.
  template <class V, class Read, class Write>
  BERTH_KERNEL void add_run(int64_t row, int64_t col, const Read& read, const Write& write) const {
    const int64_t outer = row / in.count;
    const int64_t place = row - outer * in.count;
    const int64_t line = line_of(outer, col);
    const int32_t* indices = in.indices + line;
    const int32_t index = indices[place];
    const bool starts_run = place == 0 || indices[place - 1] != index;
    const int64_t block = step * kRadix;
    if (!in.takes(index) || (!starts_run && (place & (block - 1)) != 0)) return;
    const auto continues = [&](int64_t at) { return at < in.count && indices[at] == index; };
    int64_t next = (place | (step - 1)) + 1;
    if (step > 1 && starts_run && !continues(next)) return;  // An earlier launch has added it.

    const auto part = [&](int64_t at) {
      if (step > 1) return read(partial, (outer * in.count + at) * cols + col, 1.0F);
      const int64_t i = order != nullptr ? order[line + at] : at;
      return read(in.source, in.source_row(outer, i) * cols + col, in.weight(outer, i));
    };
    V sum = part(place);
    BERTH_KEEP_LOOP for (; (next & (block - 1)) != 0 && continues(next); next += step) sum = sum + part(next);
    if (!starts_run || continues(next)) return write(partial, row * cols + col, sum);
    const int64_t to = (outer * in.size + index) * cols + col;
    write(in.target, to, read(in.target, to, 1.0F) + sum);
  }

  template <class L>
  BERTH_KERNEL void add_floats(int64_t row, int64_t col) const {
    add_run<L>(
        row, col, [](const Buffer& from, int64_t at, float weight) { return load<L>(from, at) * L(weight); },
        [](const Buffer& to, int64_t at, L value) { store(static_cast<float*>(to.data), at, value); });
  }

  BERTH_KERNEL void add_integers(int64_t row, int64_t col) const {
    add_run<uint64_t>(
        row, col,
        [](const Buffer& from, int64_t at, float /*weight*/) { return static_cast<uint64_t*>(from.data)[at]; },
        [](const Buffer& to, int64_t at, uint64_t value) { static_cast<uint64_t*>(to.data)[at] = value; });
  }

  // The last of a run writes.
  BERTH_KERNEL void write_last(int64_t row, int64_t col) const {
    const int64_t outer = row / in.count;
    const int64_t place = row - outer * in.count;
    const int64_t at = line_of(outer, col) + place;
    const int32_t index = in.indices[at];
    if (!in.takes(index) || (place + 1 < in.count && in.indices[at + 1] == index)) return;
    const int64_t i = order != nullptr ? order[at] : place;
    in.with_bits([&](auto* target, const auto* source) {
      target[(outer * in.size + index) * cols + col] = source[in.source_row(outer, i) * cols + col];
    });
  }

  BERTH_KERNEL int64_t line_of(int64_t outer, int64_t col) const {
    const int64_t first = in.index_per_outer ? outer : 0;
    return (in.index_per_column ? first * cols + col : first) * in.count;
  }

  template <class L>
  BERTH_KERNEL void map(int64_t row, int64_t col) const {
    const bool adds_floats = in.add && in.target.dtype == DType::kFloat32;
    if (adds_floats && !in.index_per_column) return add_floats<L>(row, col);
    BERTH_KEEP_LOOP for (int i = 0; i < kWidth<L>; ++i) {
      adds_floats ? add_floats<float>(row, col + i) : in.add ? add_integers(row, col + i) : write_last(row, col + i);
    }
  }
};

BERTH_KERNEL_FAMILY(ScatterKernels, ScatterInOrder, ScatterSorted);

}  // namespace berth::kernels

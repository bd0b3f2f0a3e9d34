#include <algorithm>

#include "kernels/cpu/gemm/gemm.h"
#include "kernels/cpu/library_kernels.h"

namespace berth::kernels::cpu {

void run(const Matmul& kernel, Scratch& scratch, const float* bias, const Fusion& fusion) {
  const bool pairs = kernel.a.buffer.dtype == DType::kBFloat16 && kernel.k % 2 == 0 &&
                     (kernel.transpose_a || Words::can_pair_cols(kernel.a)) &&
                     (!kernel.transpose_b || Words::can_pair_cols(kernel.b));
  const Words left = (!pairs ? Words::of : kernel.transpose_a ? Words::pairing_rows : Words::pairing_cols)(kernel.a);
  const Words right = (!pairs ? Words::of : kernel.transpose_b ? Words::pairing_cols : Words::pairing_rows)(kernel.b);
  const int64_t depth = pairs ? kernel.k / 2 : kernel.k;
  // A block of `a` stays in the second-level cache while every panel of `b` passes over it.
  const int64_t fitting = std::clamp<int64_t>(8192 / depth / kTileRows, 8, 32) * kTileRows;
  // Several blocks are an even number of like size, so that no thread is left with a long last one.
  const int64_t even = round_up(divide_up(kernel.m, fitting), 2);
  const int64_t block = kernel.m <= fitting ? kernel.m : round_up(divide_up(kernel.m, even), 2);
  const Panels panels{depth, kernel.n};
  const bool in_place = !kernel.transpose_a && left.buffer.dtype == DType::kFloat32 && fusion.input == nullptr;
  const int64_t blocks = divide_up(kernel.m, block);
  auto* packed = fusion.take_packed(panels.size(), scratch);
  auto* a_rows = scratch.take<int64_t>(block);
  auto* c_rows = scratch.take<int64_t>(block);
  // An odd number of cache lines, or the rows that a transposition writes together would evict each other.
  const int64_t copy_pitch = round_up(depth, 16) | 16;
  const auto copies = scratch.take_per_thread<float>(in_place ? 0 : block * copy_pitch);
  if (fusion.epilogue != nullptr) fusion.epilogue->reserve(blocks, scratch);
  if (scratch.measuring()) return;

  fill_multiples(a_rows, block, in_place ? left.pitch : copy_pitch);
  fill_multiples(c_rows, block, kernel.c.pitch);
  parallel_for(fusion.must_pack() ? panels.count() : 0, [&](int64_t panel, int /*thread*/) {
    pack_panel(right, kernel.transpose_b, depth, panels, panel, 0, packed);
  });

  const int64_t parts = panel_parts(panels, blocks);
  const Source source{left, fusion.input, pairs};
  const int64_t blocks_per_task = std::clamp<int64_t>(blocks / (16 * num_threads()), 1, 16);
  parallel_for(divide_up(blocks, blocks_per_task) * parts, [&](int64_t task, int thread) {
    const int64_t top = task / parts * blocks_per_task * block;
    for (int64_t row = top; row < std::min(top + blocks_per_task * block, kernel.m); row += block) {
      const int64_t rows = std::min(block, kernel.m - row);
      const Words a = kernel.transpose_a ? left.from(0, row) : left.from(row, 0);
      if (kernel.transpose_a) {
        transpose(a, depth, rows, copies[thread], copy_pitch);
      } else if (!in_place) {
        source.from(row, 0).copy(rows, depth, copies[thread], copy_pitch);
      }
      const Region own = panels.share(row, rows, task % parts, parts);
      Prefetcher prefetcher(rows * panels.size());
      if (parts == 1) {
        const int64_t next_rows = std::min(block, kernel.m - row - rows);
        if (fusion.epilogue != nullptr) fusion.epilogue->prefetch(own, prefetcher);
        if (!kernel.transpose_a) source.from(row + rows, 0).prefetch(next_rows, depth, prefetcher);
        prefetcher.add(kernel.c, {row + rows, next_rows, 0, kernel.n});
      }
      multiply({.rows = rows,
                .left = in_place ? static_cast<const float*>(a.buffer.data) : copies[thread],
                .left_rows = a_rows,
                .run_length = depth,
                .right = packed,
                .panels = panels,
                .bias = bias,
                .out = advance(kernel.c.buffer, row * kernel.c.pitch),
                .out_rows = c_rows,
                .accumulate = kernel.accumulate,
                .pairs = pairs,
                .prefetcher = &prefetcher},
               task % parts, parts);
      if (fusion.epilogue != nullptr) fusion.epilogue->take(row / block, own);
    }
  });
}

}  // namespace berth::kernels::cpu

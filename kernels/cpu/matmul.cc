#include <algorithm>

#include "product.h"
#include "tuned.h"

namespace berth::kernels::cpu {

void run(const Matmul& kernel, Scratch& scratch, const float* bias) {
  // A block of `a` stays in the second-level cache while every panel of `b` passes over it.
  const int64_t block = std::min(kernel.m, std::clamp<int64_t>(8192 / kernel.k / kTileRows, 8, 32) * kTileRows);
  const Panels panels{kernel.k, kernel.n};
  const bool in_place = !kernel.transpose_a && kernel.a.buffer.dtype == DType::kFloat32;
  auto* packed = scratch.take<float>(panels.size());
  auto* a_rows = scratch.take<int64_t>(block);
  auto* c_rows = scratch.take<int64_t>(block);
  const auto copies = scratch.take_per_thread<float>(in_place ? 0 : block * kernel.k);
  if (scratch.measuring()) return;

  fill_multiples(a_rows, block, in_place ? kernel.a.pitch : kernel.k);
  fill_multiples(c_rows, block, kernel.c.pitch);
  parallel_for(panels.count(), [&](int64_t panel, int /*thread*/) {
    pack_panel(kernel.b, kernel.transpose_b, kernel.k, panels, panel, 0, packed);
  });

  const int64_t blocks = divide_up(kernel.m, block);
  const int64_t parts = panel_parts(panels, blocks);
  const int64_t blocks_per_task = std::clamp<int64_t>(blocks / (16 * num_threads()), 1, 16);
  parallel_for(divide_up(blocks, blocks_per_task) * parts, [&](int64_t task, int thread) {
    const int64_t top = task / parts * blocks_per_task * block;
    for (int64_t row = top; row < std::min(top + blocks_per_task * block, kernel.m); row += block) {
      const int64_t rows = std::min(block, kernel.m - row);
      const Matrix a{advance(kernel.a.buffer, kernel.transpose_a ? row : row * kernel.a.pitch), kernel.a.pitch};
      if (kernel.transpose_a) {
        transpose(a, kernel.k, rows, copies[thread], kernel.k);
      } else if (!in_place) {
        copy_rows(a, rows, kernel.k, copies[thread], kernel.k);
      }
      multiply({.rows = rows,
                .left = in_place ? static_cast<const float*>(a.buffer.data) : copies[thread],
                .left_rows = a_rows,
                .run_length = kernel.k,
                .right = packed,
                .panels = panels,
                .bias = bias,
                .out = advance(kernel.c.buffer, row * kernel.c.pitch),
                .out_rows = c_rows,
                .accumulate = kernel.accumulate},
               task % parts, parts);
    }
  });
}

}  // namespace berth::kernels::cpu

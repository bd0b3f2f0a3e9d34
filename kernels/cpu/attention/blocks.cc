#include "kernels/cpu/attention/blocks.h"

#include <algorithm>

namespace berth::kernels::cpu {
namespace {

// Word k of the left operand's row i is at i * row_step + k * word_step.
void multiply_words(const float* left, int64_t row_step, int64_t word_step, bool pairs, int64_t rows,
                    const PackedBlock& right, const Tile& out, bool accumulate) {
  int64_t left_rows[kBlockTokens];
  int64_t out_rows[kBlockTokens];
  fill_multiples(left_rows, rows, row_step);
  fill_multiples(out_rows, rows, out.pitch);
  multiply({.rows = rows,
            .left = left,
            .left_rows = left_rows,
            .left_step = word_step,
            .run_length = right.panels.depth,
            .right = right.data,
            .panels = right.panels,
            .out = {out.data},
            .out_rows = out_rows,
            .accumulate = accumulate,
            .pairs = pairs});
}

}  // namespace

void Tile::clear_rows(int64_t first, int64_t count) const {
  std::memset(from(first, 0).data, 0, count * pitch * size_of(dtype));
}

void load_block(const Matrix& from, int64_t tokens, int64_t depth, const Tile& to) {
  const size_t size = size_of(to.dtype);
  if (depth != to.pitch) to.clear_rows(0, tokens);
  if (from.buffer.dtype == to.dtype) {
    for (int64_t row = 0; row < tokens; ++row) {
      std::memcpy(to.from(row, 0).data, advance(from.buffer, row * from.pitch).data, depth * size);
    }
  } else {
    copy_rows(Words::of(from), tokens, depth, to.floats(0), to.pitch);
  }
  if (tokens % 2 == 1) to.clear_rows(tokens, 1);
}

void store_block(const Tile& from, int64_t tokens, int64_t depth, const Matrix& to, const float* factors) {
  for (int64_t row = 0; row < tokens; ++row) {
    const Packet factor(factors != nullptr ? factors[row] : 1.0F);
    for (int64_t col = 0; col < depth; col += Packet::kWidth) {
      store_up_to(to.buffer, row * to.pitch + col, load<Packet>(from.floats(row), col) * factor, depth - col);
    }
  }
}

PackedBlock pack_straight(const Tile& block, int64_t tokens, float* to) {
  const PackedBlock packed = PackedBlock::straight(to, block, tokens);
  const Words words = block.has_pairs() ? Words::pairing_rows(block.matrix()) : Words::of(block.matrix());
  for (int64_t panel = 0; panel < packed.panels.count(); ++panel) {
    pack_panel(words, false, packed.panels.depth, packed.panels, panel, 0, to);
  }
  return packed;
}

PackedBlock pack_transposed(const Tile& block, int64_t tokens, int64_t depth, float* to) {
  const Panels layout{block.words(depth), tokens};
  const Words words = block.has_pairs() ? Words::pairing_cols(block.matrix()) : Words::of(block.matrix());
  for (int64_t panel = 0; panel < layout.count(); ++panel) pack_panel(words, true, layout.depth, layout, panel, 0, to);
  return PackedBlock::transposed(to, block, tokens, depth);
}

void multiply_block(const Tile& left, int64_t rows, const PackedBlock& right, const Tile& out, bool accumulate) {
  multiply_words(left.floats(0), left.words(left.pitch), 1, left.has_pairs(), rows, right, out, accumulate);
}

void add_transposed_product(const Tile& left, int64_t rows, int64_t cols, const PackedBlock& right, const Tile& out,
                            float* spare) {
  if (!left.has_pairs()) return multiply_words(left.floats(0), 1, left.pitch, false, cols, right, out, true);
  copy_rows(Words::pairing_rows(left.matrix()), left.words(rows), whole_packets(cols), spare, left.pitch);
  multiply_words(spare, 1, left.pitch, true, cols, right, out, true);
}

}  // namespace berth::kernels::cpu

// The operands of attention's products, in blocks of tokens. They are words, as in packing.h.
#pragma once

#include "kernels/cpu/gemm/gemm.h"
#include "kernels/cpu/scratch.h"

namespace berth::kernels::cpu {

inline constexpr int64_t kBlockTokens = 64;

// The rows of a matrix in a thread's own memory.
struct Tile {
  void* data = nullptr;
  DType dtype = DType::kFloat32;  // Or bfloat16, whose values are multiplied in pairs.
  int64_t pitch = 0;

  bool has_pairs() const { return dtype == DType::kBFloat16; }
  int64_t words(int64_t count) const { return has_pairs() ? divide_up(count, 2) : count; }
  Matrix matrix() const { return {{data, dtype}, pitch}; }
  Tile from(int64_t row, int64_t col) const { return {advance({data, dtype}, row * pitch + col).data, dtype, pitch}; }
  float* floats(int64_t row) const { return static_cast<float*>(data) + row * pitch; }
  void clear_rows(int64_t first, int64_t count) const;
};

// Zeros follow the `depth` values of a token's row, up to this many.
constexpr int64_t padded_depth(int64_t depth) { return round_up(depth, 16); }

// Memory for `rows` rows in either dtype.
inline Tile take_tile(Scratch& scratch, int64_t rows, int64_t pitch, DType dtype = DType::kFloat32) {
  return {scratch.take<float>(rows * pitch), dtype, pitch};
}

// The dtype of the tiles that multiply operands of this one.
inline DType word_dtype(DType dtype) { return dtype == DType::kBFloat16 && has_fast_pairs() ? dtype : DType::kFloat32; }

// Copies up to kBlockTokens tokens. A row of zeros follows an odd count.
void load_block(const Matrix& from, int64_t tokens, int64_t depth, const Tile& to);
// Stores rows of float32, each times its factor if those are given.
void store_block(const Tile& from, int64_t tokens, int64_t depth, const Matrix& to, const float* factors = nullptr);

// A block as the right operand of a product, in kBlockTokens * block.pitch floats.
struct PackedBlock {
  float* data = nullptr;
  Panels panels;

  // The product sums over the block's tokens.
  static PackedBlock straight(float* data, const Tile& block, int64_t tokens) {
    return {data, {block.words(tokens), block.pitch}};
  }
  // The product sums over the block's depth, and has a column for each token.
  static PackedBlock transposed(float* data, const Tile& block, int64_t tokens, int64_t depth) {
    return {data, {block.words(depth), whole_packets(tokens)}};
  }
};

// Both take a block from load_block().
PackedBlock pack_straight(const Tile& block, int64_t tokens, float* to);
PackedBlock pack_transposed(const Tile& block, int64_t tokens, int64_t depth, float* to);

// out = left * right or out += that, for up to kBlockTokens rows of the float32 `out`.
void multiply_block(const Tile& left, int64_t rows, const PackedBlock& right, const Tile& out, bool accumulate);
// out += the transpose of left[rows, cols] * right. An odd number of rows is followed by zeros. `spare` is a block.
void add_transposed_product(const Tile& left, int64_t rows, int64_t cols, const PackedBlock& right, const Tile& out,
                            float* spare);

}  // namespace berth::kernels::cpu

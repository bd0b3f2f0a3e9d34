// The one inner loop behind matmul and every convolution. A few rows by a panel of columns stay in registers; each
// value of the left operand is broadcast from where it lies, and the right operand is packed beforehand.
#pragma once

#include "packet.h"

namespace berth::kernels::cpu {

inline constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kTilePackets = 4;  // 32 registers
#else
inline constexpr int kTilePackets = 2;  // 16 registers
#endif

// The packed layout of a right operand. Its columns, padded with zeros to whole packets, are cut into panels of nearly
// equal width, and each panel holds all its `depth` rows together.
struct Panels {
  int64_t depth = 0;
  int64_t cols = 0;

  int64_t size() const { return depth * whole_packets(cols); }
  int64_t count() const { return divide_up(packets(), kTilePackets); }
  int64_t first_col(int64_t panel) const { return panel * packets() / count() * Packet::kWidth; }
  int64_t width(int64_t panel) const { return first_col(panel + 1) - first_col(panel); }
  int64_t offset(int64_t panel, int64_t row = 0) const { return first_col(panel) * depth + row * width(panel); }

 private:
  int64_t packets() const { return divide_up(cols, Packet::kWidth); }
};

// Fills `rows` rows of one panel, from `first_row` on. `from` is [rows, cols], or [cols, rows] if `transposed`.
void pack_panel(const Matrix& from, bool transposed, int64_t rows, const Panels& layout, int64_t panel,
                int64_t first_row, float* packed);

// Fills every panel from [depth, cols].
void pack(const Matrix& from, const Panels& layout, float* packed);

// Converts [rows, cols] to float32 rows that are `to_pitch` apart.
void copy_rows(const Matrix& from, int64_t rows, int64_t cols, float* to, int64_t to_pitch);
// Converts [rows, cols] to float32 [cols, rows], or adds it there.
void transpose(const Matrix& from, int64_t rows, int64_t cols, float* to, int64_t to_pitch, bool accumulate = false);

// out[i, j] = bias[j] + the sum over r < runs and k < run_length of
//             left[left_rows[i] + run_starts[r] + k * left_step] * right[r * run_length + k, j]
// where row i of `out` starts at out_rows[i]. With a row for each output pixel and a run for each kernel row, this is a
// convolution; with a row for each weight and a run for each image row, its weight gradient.
struct Product {
  static constexpr int64_t kOneRun[] = {0};

  int64_t rows = 0;
  const float* left = nullptr;
  const int64_t* left_rows = nullptr;
  int64_t left_step = 1;
  int64_t runs = 1;
  const int64_t* run_starts = kOneRun;
  int64_t run_length = 0;
  const float* right = nullptr;
  Panels panels;
  const float* bias = nullptr;
  Buffer out;
  const int64_t* out_rows = nullptr;
  bool accumulate = false;
};

// Computes one of `parts` shares of the panels, on this thread.
void multiply(const Product& product, int64_t part = 0, int64_t parts = 1);

// Into how many parts to cut the panels so that `tasks` pieces of work keep every thread busy.
int64_t panel_parts(const Panels& panels, int64_t tasks);

// table[i] = i * step
void fill_multiples(int64_t* table, int64_t count, int64_t step);

}  // namespace berth::kernels::cpu

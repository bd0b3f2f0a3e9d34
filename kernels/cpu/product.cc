#include "product.h"

#include <algorithm>

#include "berth/kernels/thread_pool.h"

namespace berth::kernels::cpu {
namespace {

constexpr int kLanes = Packet::kWidth;

// Stores a tile that is not plain float32, or is cut off by the last column.
[[gnu::noinline]] void store_tile_slowly(const Product& p, int64_t row, int rows, int64_t col, int packets,
                                         const Packet* tile) {
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < packets; ++j) {
      const int64_t at = p.out_rows[row + i] + col + j * kLanes;
      const int64_t count = p.panels.cols - col - j * kLanes;
      const Packet value = tile[i * packets + j];
      store_up_to(p.out, at, p.accumulate ? value + load_up_to(p.out, at, count) : value, count);
    }
  }
}

template <int kRows, int kPackets>
BERTH_KERNEL void multiply_tile(const Product& p, int64_t row, int64_t col, const float* right, const Packet* bias,
                                bool plain) {
  Packet sums[kRows][kPackets];
  const float* left[kRows];
  BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
    left[i] = p.left + p.left_rows[row + i];
    BERTH_UNROLL for (int j = 0; j < kPackets; ++j) sums[i][j] = bias[j];
  }

  const int64_t step = p.left_step;
  for (int64_t run = 0; run < p.runs; ++run) {
    int64_t at = p.run_starts[run];
    const float* const end = right + p.run_length * kPackets * kLanes;
    do {
      Packet columns[kPackets];
      BERTH_UNROLL for (int j = 0; j < kPackets; ++j) columns[j] = load<Packet>(right, j * kLanes);
      BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
        const Packet value(left[i][at]);
        BERTH_UNROLL for (int j = 0; j < kPackets; ++j) sums[i][j] = sums[i][j] + value * columns[j];
      }
      at += step;
      right += kPackets * kLanes;
    } while (right != end);
  }

  if (!plain) [[unlikely]] {
    Packet tile[kRows * kPackets];
    BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
      BERTH_UNROLL for (int j = 0; j < kPackets; ++j) tile[i * kPackets + j] = sums[i][j];
    }
    return store_tile_slowly(p, row, kRows, col, kPackets, tile);
  }
  float* const out = static_cast<float*>(p.out.data) + col;
  const int64_t* const out_rows = p.out_rows + row;
  if (p.accumulate) {
    BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
      BERTH_UNROLL for (int j = 0; j < kPackets; ++j) {
        sums[i][j] = sums[i][j] + load<Packet>(out + out_rows[i], j * kLanes);
      }
    }
  }
  BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
    float* const to = out + out_rows[i];
    BERTH_UNROLL for (int j = 0; j < kPackets; ++j) store(to, j * kLanes, sums[i][j]);
  }
}

// Takes rows from `row` on in tiles of kRows, and leaves what remains to smaller tiles.
template <int kRows, int kPackets>
[[gnu::noinline]] void multiply_rows(const Product& p, int64_t row, int64_t col, const Packet* bias) {
  const float* right = p.right + col * p.panels.depth;
  const bool plain = p.out.dtype == DType::kFloat32 && col + kPackets * kLanes <= p.panels.cols;
  // Four rows twice are faster than six and two, as two rows cannot hide the latency of an addition.
  const int64_t end = p.rows - (kRows == kTileRows && p.rows > kRows && p.rows % kRows == 2 ? 8 : 0);
  for (; row + kRows <= end; row += kRows) multiply_tile<kRows, kPackets>(p, row, col, right, bias, plain);
  if constexpr (kRows > 1) {
    if (row < p.rows) multiply_rows<kRows == kTileRows ? 4 : kRows - 1, kPackets>(p, row, col, bias);
  }
}

template <int kPackets>
void multiply_panel(const Product& p, int64_t col, int64_t width) {
  if constexpr (kPackets > 1) {
    if (width < kPackets * kLanes) return multiply_panel<kPackets - 1>(p, col, width);
  }
  Packet bias[kPackets];
  for (int j = 0; j < kPackets; ++j) {
    const int64_t at = col + j * kLanes;
    bias[j] = p.bias != nullptr ? load_up_to({const_cast<float*>(p.bias)}, at, p.panels.cols - at) : Packet(0.0F);
  }
  multiply_rows<kTileRows, kPackets>(p, 0, col, bias);
}

}  // namespace

void multiply(const Product& product, int64_t part, int64_t parts) {
  const int64_t count = product.panels.count();
  int64_t col = product.panels.first_col(part * count / parts);
  for (int64_t panel = part * count / parts, end = (part + 1) * count / parts; panel < end; ++panel) {
    const int64_t next = product.panels.first_col(panel + 1);
    multiply_panel<kTilePackets>(product, col, next - col);
    col = next;
  }
}

int64_t panel_parts(const Panels& panels, int64_t tasks) {
  return num_threads() == 1 ? 1 : std::min(divide_up(2 * num_threads(), tasks), panels.count());
}

void fill_multiples(int64_t* table, int64_t count, int64_t step) {
  for (int64_t i = 0; i < count; ++i) table[i] = i * step;
}

void copy_rows(const Matrix& from, int64_t rows, int64_t cols, float* to, int64_t to_pitch) {
  if (from.pitch == cols && to_pitch == cols) {
    cols *= rows;
    rows = 1;
  }
  const Matrix source = from;
  for (int64_t row = 0; row < rows; ++row, to += to_pitch) {
    int64_t col = 0;
    for (; col + Packets<2>::kWidth <= cols; col += Packets<2>::kWidth) {
      store(to, col, load<Packets<2>>(source, row, col));
    }
    if (col + kLanes <= cols) {
      store(to, col, load<Packet>(source, row, col));
      col += kLanes;
    }
    for (; col < cols; ++col) to[col] = load<float>(source, row, col);
  }
}

void transpose(const Matrix& from, int64_t rows, int64_t cols, float* to, int64_t to_pitch, bool accumulate) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t col = 0; col < cols; col += kLanes) {
      simd::PacketBlock<Register, kLanes> block;
      BERTH_UNROLL for (int i = 0; i < kLanes; ++i) {
        const int64_t at = (row + i) * from.pitch + col;
        block.packet[i] = (row + i < rows ? load_up_to(from.buffer, at, cols - col) : Packet(0.0F)).part[0];
      }
      simd::ptranspose(block);
      for (int i = 0; i < kLanes && col + i < cols; ++i) {
        const int64_t at = (col + i) * to_pitch + row;
        Packet value;
        value.part[0] = block.packet[i];
        store_up_to({to}, at, accumulate ? value + load_up_to({to}, at, rows - row) : value, rows - row);
      }
    }
  }
}

void pack_panel(const Matrix& from, bool transposed, int64_t rows, const Panels& layout, int64_t panel,
                int64_t first_row, float* packed) {
  const int64_t col = layout.first_col(panel);
  const int64_t width = layout.width(panel);
  const int64_t used = std::min(width, layout.cols - col);
  float* to = packed + layout.offset(panel, first_row);
  if (used < width) std::fill_n(to, rows * width, 0.0F);
  if (transposed) {
    transpose({advance(from.buffer, col * from.pitch), from.pitch}, used, rows, to, width);
  } else {
    copy_rows({advance(from.buffer, col), from.pitch}, rows, used, to, width);
  }
}

void pack(const Matrix& from, const Panels& layout, float* packed) {
  // A few rows at a time, so that memory is read nearly in order.
  constexpr int64_t kRows = 32;
  for (int64_t row = 0; row < layout.depth; row += kRows) {
    const Matrix rows{advance(from.buffer, row * from.pitch), from.pitch};
    for (int64_t panel = 0; panel < layout.count(); ++panel) {
      pack_panel(rows, false, std::min(kRows, layout.depth - row), layout, panel, row, packed);
    }
  }
}

}  // namespace berth::kernels::cpu

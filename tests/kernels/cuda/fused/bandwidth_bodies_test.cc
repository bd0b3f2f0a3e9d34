// The thread bodies that keep rows in registers or take packed 16-bit operands, against the general ones.
#include <gmock/gmock.h>

#include "kernels/shared/norm/normalization.h"
#include "kernels/shared/reduction/softmax.h"
#include "tests/support/emulated_gpu/host_grid.h"

namespace berth::kernels::cuda {
namespace {

// `kernel` writes the float32 `out`. Sums are in another order, so the last bits differ.
template <class K>
void expect_as_in_memory(const K& kernel, const HostMatrix& out) {
  ASSERT_TRUE(can_hold_rows(kernel));
  run_rows(kernel, row_geometry(kernel), Order::kAscending);
  const std::vector<float> expected = out.values();
  for (const Order order : {Order::kAscending, Order::kDescending}) {
    for (int64_t i = 0; i < kernel.rows * kernel.cols; ++i) {
      kernels::store(out.matrix(), i / kernel.cols, i % kernel.cols, NAN);
    }
    run_held_rows(kernel, order);
    EXPECT_THAT(out.values(), testing::Pointwise(testing::FloatNear(2e-5F), expected));
  }
}

TEST(HeldRows, GiveWhatRowsInMemoryDo) {
  const RowKernel shapes[] = {{261, 8}, {3, 24}, {9, 768}, {5, 1032}, {1, 8192}};
  int turn = 0;
  for (const RowKernel& shape : shapes) {
    SCOPED_TRACE(shape.cols);
    constexpr DType kTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
    const HostMatrix a(shape.rows, shape.cols, kTypes[turn % 3], 8);
    const HostMatrix b(shape.rows, shape.cols, kTypes[++turn % 3], 16, 8);
    const HostMatrix affine(2, shape.cols);
    const HostMatrix statistics(shape.rows, 2);
    const HostMatrix sum(shape.rows, shape.cols);
    const HostMatrix out(shape.rows, shape.cols, DType::kFloat32, 4);
    const LayerNormOperands in{a.matrix(), {affine.floats(), affine.floats() + shape.cols}, statistics.floats()};
    expect_as_in_memory(LayerNorm{shape, in, 0.1F, out.matrix(), b.matrix(), sum.matrix()}, sum);
    expect_as_in_memory(LayerNorm{shape, in, 0.1F, out.matrix(), b.matrix(), sum.matrix()}, out);
    expect_as_in_memory(LayerNormDataGradient{shape, in, b.matrix(), out.matrix()}, out);
    expect_as_in_memory(Softmax{shape, a.matrix(), out.matrix(), false, 2, true, 3, shape.cols / 2 + 1}, out);
    expect_as_in_memory(SoftmaxGradient{shape, a.matrix(), b.matrix(), out.matrix()}, out);
  }
}

TEST(HeldRows, AreWholeAlignedVectorsThatFitInABlock) {
  const auto holds = [](int64_t cols, int64_t padding, int64_t offset) {
    const HostMatrix x(2, cols, DType::kBFloat16, padding, offset);
    return can_hold_rows(Softmax{{2, cols}, x.matrix(), x.matrix()});
  };
  EXPECT_TRUE(holds(16, 8, 8));
  EXPECT_FALSE(holds(12, 4, 0) || holds(16, 4, 0) || holds(16, 0, 4) || holds(8200, 0, 0));
}

TEST(PackedBody, GivesWhatTheGeneralOneDoesAtEveryDepth) {
  constexpr int64_t kCols = 8 * 1100;
  const uint64_t key = 7;
  for (int depth = 1; depth <= kMaxDepth; ++depth) {
    const DType dtype = depth % 2 == 0 ? DType::kBFloat16 : DType::kFloat16;
    const HostMatrix a(1, kCols, dtype);
    const HostMatrix b(1, kCols, dtype);
    // Each adds to `b`, which the first also reads.
    const auto compare = [&](const auto& kernel) {
      ASSERT_TRUE(is_packed(kernel));
      const std::vector<float> before = b.values();
      run_map(kernel);
      const std::vector<float> expected = b.values();
      for (int64_t i = 0; i < kCols; ++i) kernels::store(b.matrix(), 0, i, before[i]);
      Geometry grid = packed_geometry(kernel);
      grid.depth = depth;
      grid.row_blocks = (grid.row_blocks + depth - 1) / depth;
      run_packed(kernel, grid);
      EXPECT_EQ(b.values(), expected);
    };
    compare(
        Elementwise<Arithmetic>{{1, kCols}, {Operator::kMultiply}, {}, {a.strided(), b.strided()}, b.strided(), true});
    compare(Dropout{{1, kCols}, a.buffer(), b.buffer(), 0.5F, &key, 3, true});
  }
  const Geometry large = packed_geometry({1, (int64_t{1} << 36) + 8});
  EXPECT_GE(int64_t{large.row_blocks} * large.depth * large.tile_units, large.vectors);
}

}  // namespace
}  // namespace berth::kernels::cuda

// Lowered kernels, run on the host with plain loops in place of cuBLASLt and cuDNN. Values are such that every sum is
// exact in float32.
#include "kernels/cuda/lowering.h"

#include <gtest/gtest.h>

#include <bit>
#include <set>

#include "kernels/cuda/cublas/gemm_runner.h"
#include "kernels/cuda/scratch.h"
#include "tests/kernels/cuda/conv_shapes.h"
#include "tests/support/emulated_gpu/host_grid.h"

namespace berth::kernels::cuda {
namespace {

// Calls visit(x's pixel, x's channel, y's pixel, y's channel, column of w) for each product of a convolution.
template <class Visit>
void each_product(const ConvShape& s, const Visit& visit) {
  const int group_in = s.in_channels / s.groups;
  for (int out = 0; out < s.batch * s.y.out * s.x.out; ++out) {
    for (int tap = 0; tap < s.y.kernel * s.x.kernel; ++tap) {
      const int y = out / s.x.out % s.y.out * s.y.stride - s.y.padding + tap / s.x.kernel * s.y.dilation;
      const int x = out % s.x.out * s.x.stride - s.x.padding + tap % s.x.kernel * s.x.dilation;
      if (y < 0 || y >= s.y.in || x < 0 || x >= s.x.in) continue;
      const int in = (out / s.x.out / s.y.out * s.y.in + y) * s.x.in + x;
      for (int k = 0; k < s.out_channels; ++k) {
        const int first = k / (s.out_channels / s.groups) * group_in;
        for (int c = 0; c < group_in; ++c) visit(in, first + c, out, k, tap * group_in + c);
      }
    }
  }
}

int weight_cols(const ConvShape& s) { return s.y.kernel * s.x.kernel * s.in_channels / s.groups; }
int in_pixels(const ConvShape& s) { return s.batch * s.y.in * s.x.in; }
int out_pixels(const ConvShape& s) { return s.batch * s.y.out * s.x.out; }

// The tensor that a direction writes, packed, from the two that it reads.
std::vector<float> convolve(Direction direction, const ConvShape& s, Matrix x, Matrix w, Matrix y) {
  const int sizes[] = {out_pixels(s) * s.out_channels, in_pixels(s) * s.in_channels, s.out_channels * weight_cols(s)};
  std::vector<float> result(sizes[static_cast<int>(direction)]);
  each_product(s, [&](int in, int c, int out, int k, int tap) {
    if (direction == Direction::kForward) {
      result[out * s.out_channels + k] += load<float>(x, in, c) * load<float>(w, k, tap);
    } else if (direction == Direction::kDataGradient) {
      result[in * s.in_channels + c] += load<float>(y, out, k) * load<float>(w, k, tap);
    } else {
      result[k * weight_cols(s) + tap] += load<float>(y, out, k) * load<float>(x, in, c);
    }
  });
  return result;
}

void evaluate(const PackedConv& conv) {
  const ConvShape& s = conv.shape;
  for (void* data : {conv.x, conv.w, conv.y}) ASSERT_EQ(reinterpret_cast<uintptr_t>(data) % kVectorBytes, 0U);
  const Matrix x{{conv.x, conv.dtype}, s.in_channels};
  const Matrix w{{conv.w, conv.dtype}, weight_cols(s)};
  const Matrix y{{conv.y, conv.dtype}, s.out_channels};
  const Matrix written[] = {y, x, w};
  int64_t at = 0;
  for (const float value : convolve(conv.direction, s, x, w, y)) {
    kernels::store(written[static_cast<int>(conv.direction)], 0, at++, value, conv.accumulate);
  }
}

// A column-major GEMM, with cuBLAS's checks.
void evaluate(const Gemm& gemm) {
  const GemmDescriptors accepted(gemm, true);
  if (gemm.batch > 1) {
    for (int64_t index = 0; index < gemm.batch; ++index) {
      Gemm one = gemm;
      one.batch = 1;
      for (GemmOperand* operand : {&one.a, &one.b, &one.c}) operand->buffer.data = operand->data(0, index);
      evaluate(one);
    }
    return;
  }
  for (const GemmOperand& operand : {gemm.a, gemm.b, gemm.c}) {
    ASSERT_GE(operand.leading, operand.rows);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(operand.buffer.data) % operand.alignment(), 0U);
    ASSERT_EQ(operand.leading * size_of(operand.buffer.dtype) % operand.alignment(), 0U);
  }
  const auto rows = [](const GemmOperand& m) { return m.transposed ? m.cols : m.rows; };
  const auto cols = [](const GemmOperand& m) { return m.transposed ? m.rows : m.cols; };
  const auto at = [](const GemmOperand& m, int64_t i, int64_t j) {
    return load<float>(m.buffer, m.transposed ? j + i * m.leading : i + j * m.leading);
  };
  ASSERT_FALSE(gemm.c.transposed);
  ASSERT_EQ(gemm.a.buffer.dtype, gemm.b.buffer.dtype);
  ASSERT_EQ(std::tuple(rows(gemm.a), cols(gemm.a), cols(gemm.b)), std::tuple(gemm.c.rows, rows(gemm.b), gemm.c.cols));
  for (int64_t i = 0; i < gemm.c.rows; ++i) {
    for (int64_t j = 0; j < gemm.c.cols; ++j) {
      float sum = gemm.accumulate ? at(gemm.c, i, j) : 0;
      for (int64_t k = 0; k < cols(gemm.a); ++k) sum += at(gemm.a, i, k) * at(gemm.b, k, j);
      kernels::store(gemm.c.buffer, i + j * gemm.c.leading, sum);
    }
  }
}

struct PlainLibraries final : HostExecutor {
  using HostExecutor::run;
  void run(const Gemm& call, std::span<std::byte> /*workspace*/) override { evaluate(call); }
  void run(const PackedConv& call, std::span<std::byte> /*workspace*/) override { evaluate(call); }
  void run(const AttentionCall& /*call*/, std::span<std::byte> /*workspace*/) override { FAIL(); }
};

// Returns the steps that it ran, which are none for a direct convolution.
template <class K>
Lowering run_lowered(const K& kernel) {
  if (const auto direct = direct_conv(kernel)) {
    const size_t bytes = scratch_for(kernel, Card(), [](const auto& /*call*/) { return ScratchNeed(); }).least;
    run_direct(*direct, HostMatrix(1, static_cast<int64_t>(bytes), DType::kUInt8).buffer().data);
    return {};
  }
  const Lowering sized = lower(kernel, nullptr);
  const HostMatrix scratch(1, static_cast<int64_t>(sized.staging_bytes), DType::kUInt8);
  Lowering steps = lower(kernel, static_cast<std::byte*>(scratch.buffer().data));
  const auto key = [](const auto& call) { return plan_key(call); };
  EXPECT_EQ(steps.staging_bytes, sized.staging_bytes);
  EXPECT_EQ(steps.staging_bytes % 256, 0U);
  EXPECT_EQ(std::visit(key, steps.call), std::visit(key, sized.call));

  PlainLibraries().execute(steps, {static_cast<std::byte*>(scratch.buffer().data), steps.staging_bytes});
  return steps;
}

TEST(Lowering, MatmulIsAColumnMajorProduct) {
  for (const auto& [m, n, k] : {std::tuple{5, 3, 7}, {1, 4, 6}, {4, 1, 1}, {8, 16, 8}}) {
    for (int variant = 0; variant < 16; ++variant) {
      const bool flip_a = (variant & 1) != 0;
      const bool flip_b = (variant & 2) != 0;
      const bool accumulate = (variant & 4) != 0;
      const int slice = variant / 8 * 3;
      const DType dtype = slice == 0 ? DType::kFloat32 : DType::kBFloat16;
      const HostMatrix a(flip_a ? k : m, flip_a ? m : k, dtype, slice, slice);
      const HostMatrix b(flip_b ? n : k, flip_b ? k : n, dtype, 2 * slice);
      const HostMatrix c(m, n, DType::kFloat32, slice, slice);
      std::vector<float> expected = accumulate ? c.values() : std::vector<float>(m * n);
      for (int i = 0; i < m * n; ++i) {
        for (int j = 0; j < k; ++j) {
          expected[i] += (flip_a ? a.at(j, i / n) : a.at(i / n, j)) * (flip_b ? b.at(i % n, j) : b.at(j, i % n));
        }
      }
      Matmul kernel{m, n, k, a.matrix(), b.matrix(), c.matrix(), flip_a, flip_b, accumulate};
      if (m == 1) kernel.c.pitch = 0;
      run_lowered(kernel);
      EXPECT_EQ(c.values(), expected) << m << " x " << n << " x " << k << ", variant " << variant;
    }
  }
}

TEST(Lowering, GivesCublasTheLongerBatchAxis) {
  const Matrix at{{reinterpret_cast<void*>(4096), DType::kFloat32}, 8};
  const Matmul kernel{.m = 8, .n = 8, .k = 8, .a = at, .b = at, .c = at, .batch = {{3, 66, 0, 64}, {5, 256, 512, 192}}};
  const Gemm gemm = std::get<Gemm>(lower(kernel, nullptr).call);
  EXPECT_EQ(gemm.calls, 3);
  EXPECT_EQ(gemm.b.data(2), reinterpret_cast<void*>(4096 + 2 * 66 * 4));
  EXPECT_EQ(std::pair(gemm.a.alignment(), gemm.b.alignment()), std::pair(16U, 8U));

  const GemmDescriptors described(gemm, true);
  for (const auto& [layout, step] :
       {std::pair{described.a.get(), 512}, {described.b.get(), 256}, {described.c.get(), 192}}) {
    int32_t count = 0;
    int64_t offset = 0;
    size_t bytes = 0;
    cublasLtMatrixLayoutGetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count, &bytes);
    cublasLtMatrixLayoutGetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &offset, sizeof offset,
                                     &bytes);
    EXPECT_EQ(count, 5);
    EXPECT_EQ(offset, step);
  }
}

TEST(Lowering, DeclaresTheAlignmentOfEveryColumn) {
  const auto alignment = [](uintptr_t address, int64_t leading, DType dtype) {
    return GemmOperand{{reinterpret_cast<void*>(address), dtype}, 3, 5, leading}.alignment();
  };
  EXPECT_EQ(alignment(4096, 128, DType::kBFloat16), 16U);
  EXPECT_EQ(alignment(4096 + 8, 128, DType::kBFloat16), 8U);
  EXPECT_EQ(alignment(4096, 67, DType::kBFloat16), 2U);
  EXPECT_EQ(alignment(4096, 67, DType::kFloat32), 4U);
}

// Runs all three directions. `slice` widens and shifts the tensors; `add` turns on the bias and accumulation.
void check_convolution(const ConvShape& s, DType dtype, int slice, bool add) {
  const HostMatrix x(in_pixels(s), s.in_channels, dtype, slice, slice);
  const HostMatrix w(s.out_channels, weight_cols(s), dtype, 0, slice);
  const HostMatrix dy(out_pixels(s), s.out_channels, dtype, slice);
  const auto expect = [&](Direction direction, const HostMatrix& out, std::vector<float> addend, const auto& kernel) {
    std::vector<float> expected = convolve(direction, s, x.matrix(), w.matrix(), dy.matrix());
    const Lowering steps = run_lowered(kernel);
    for (size_t i = 0; i < expected.size(); ++i) {
      if (steps.copy_out || steps.add_bias) expected[i] = rounded(expected[i], dtype);
      expected[i] = rounded(expected[i] + (add ? addend[i % addend.size()] : 0), out.buffer().dtype);
    }
    EXPECT_EQ(out.values(), expected) << "direction " << static_cast<int>(direction);
  };

  const HostMatrix bias(1, s.out_channels, DType::kFloat32, 0, slice);
  const HostMatrix y(out_pixels(s), s.out_channels, dtype, slice, slice);
  const HostMatrix dx(in_pixels(s), s.in_channels, dtype, slice);
  const HostMatrix dw(s.out_channels, weight_cols(s), DType::kFloat32, 0, slice);
  expect(Direction::kForward, y, bias.values(),
         ConvForward{s, x.matrix(), w.buffer(), add ? bias.floats() : nullptr, y.matrix()});
  expect(Direction::kDataGradient, dx, dx.values(), ConvDataGradient{s, dy.matrix(), w.buffer(), dx.matrix(), add});
  expect(Direction::kWeightGradient, dw, dw.values(), ConvWeightGradient{s, x.matrix(), dy.matrix(), dw.floats(), add});
}

TEST(Lowering, ConvolutionsMatchTheirDefinition) {
  int index = 0;
  for (const ConvShape& shape : odd_conv_shapes()) {
    for (int variant = 0; variant < 8; ++variant) {
      SCOPED_TRACE(testing::Message() << "shape " << index << ", variant " << variant);
      check_convolution(shape, variant < 4 ? DType::kFloat32 : DType::kBFloat16, variant % 2 * 3, (variant & 2) != 0);
    }
    ++index;
  }
}

TEST(Lowering, CutsAPointwiseWeightGradientsLongSumIntoABatch) {
  const auto parts = [](int batch, int side, int in, int out) {
    const ConvAxis axis = conv_axis(side, 1);
    const Matrix x{{nullptr, DType::kBFloat16}, in};
    const Matrix dy{{nullptr, DType::kBFloat16}, out};
    return std::get<Gemm>(lower(ConvWeightGradient{{batch, in, out, 1, axis, axis}, x, dy}, nullptr).call).batch;
  };
  EXPECT_EQ(parts(16, 160, 32, 32), 256);
  EXPECT_EQ(parts(16, 40, 384, 128), 20);
  EXPECT_EQ(parts(16, 40, 1024, 1024), 1);
  EXPECT_EQ(parts(1, 101, 8, 8), 1);
  EXPECT_EQ(parts(3, 39, 8, 5), 1);
  ASSERT_EQ(parts(3, 42, 8, 5), 9);
  const ConvAxis axis = conv_axis(42, 1);
  for (int variant = 0; variant < 8; ++variant) {
    check_convolution({3, 8, 5, 1, axis, axis}, variant < 4 ? DType::kFloat32 : DType::kBFloat16, variant % 2 * 3,
                      (variant & 2) != 0);
  }
}

TEST(DirectConv, MatchesTheDefinitionAtEveryEdge) {
  int variant = 0;
  for (const auto& [height, width] : {std::pair{1, 1}, {2, 2}, {3, 5}, {4, 6}, {5, 7}, {2, 8}, {6, 9}, {13, 26}}) {
    for (const auto& [in, out, stride] : {std::tuple{8, 8, 1}, {24, 24, 2}, {3, 16, 2}, {264, 264, 1}, {3, 96, 2}}) {
      if (out > 24 && height != 5) continue;
      const ConvShape shape{
          2, in, out, in == out ? in : 1, conv_axis(height, 3, stride, 1), conv_axis(width, 3, stride, 1)};
      for (const bool add : {false, true}) {
        SCOPED_TRACE(testing::Message() << height << " x " << width << " x " << in << ", variant " << ++variant);
        check_convolution(shape, variant % 3 == 0 ? DType::kFloat16 : DType::kBFloat16, in > 3 && add ? 8 : 0, add);
      }
    }
  }
}

TEST(DirectConv, LeavesToCudnnWhatItCannotRun) {
  const Buffer aligned{reinterpret_cast<void*>(4096), DType::kBFloat16};
  const Buffer shifted{reinterpret_cast<void*>(4098), DType::kBFloat16};
  const Buffer floats{aligned.data, DType::kFloat32};
  const ConvAxis same = conv_axis(8, 3, 1, 1);
  const ConvAxis halving = conv_axis(8, 3, 2, 1);
  const auto is_direct = [&](const ConvShape& shape, const Matrix& x, Buffer weights) {
    return direct_conv(ConvForward{shape, x, weights, nullptr, {{aligned.data, x.buffer.dtype}, 48}}).has_value();
  };
  const ConvShape depthwise{1, 16, 16, 16, same, same};
  EXPECT_TRUE(is_direct(depthwise, {aligned, 24}, aligned));
  EXPECT_FALSE(is_direct(depthwise, {aligned, 20}, aligned));
  EXPECT_FALSE(is_direct(depthwise, {shifted, 24}, aligned));
  EXPECT_FALSE(is_direct(depthwise, {aligned, 24}, shifted));
  EXPECT_FALSE(is_direct(depthwise, {floats, 24}, floats));
  for (const ConvShape& other : {ConvShape{1, 12, 12, 12, same, same},
                                 {1, 16, 32, 16, same, same},
                                 {1, 16, 16, 16, same, halving},
                                 {1, 16, 16, 16, same, conv_axis(8, 3)},
                                 {1, 16, 16, 16, same, conv_axis(8, 3, 1, 1, 2)}}) {
    EXPECT_FALSE(is_direct(other, {aligned, 24}, aligned));
  }
  EXPECT_TRUE(is_direct({1, 3, 16, 1, halving, halving}, {shifted, 3}, aligned));
  EXPECT_FALSE(is_direct({1, 3, 16, 1, halving, halving}, {aligned, 4}, aligned));
  EXPECT_FALSE(is_direct({1, 3, 16, 1, same, same}, {aligned, 3}, aligned));
  EXPECT_FALSE(is_direct({1, 3, 24, 3, halving, halving}, {aligned, 3}, aligned));
}

TEST(Lowering, CopiesOnlyWhatCudnnCannotUseInPlace) {
  const Buffer aligned{reinterpret_cast<void*>(4096), DType::kBFloat16};
  const ConvAxis three = conv_axis(8, 3, 1, 1);
  const ConvAxis one = conv_axis(8, 1);
  const auto staging = [&](const ConvAxis& axis, int64_t x_pitch) {
    const ConvForward kernel{{1, 16, 16, 1, axis, axis}, {aligned, x_pitch}, aligned, nullptr, {aligned, 16}};
    return lower(kernel, nullptr).staging_bytes;
  };
  EXPECT_EQ(staging(three, 16), 0U);
  EXPECT_EQ(staging(three, 48), 8U * 8 * 16 * 2);
  EXPECT_EQ(staging(one, 48), 0U);
}

TEST(PlanKey, TellsAllConvolutionsApart) {
  std::set<PlanKey> keys;
  for (size_t field = 0; field < sizeof(ConvShape) / sizeof(int); ++field) {
    auto fields = std::bit_cast<std::array<int, sizeof(ConvShape) / sizeof(int)>>(ConvShape());
    fields[field] += 1;
    keys.insert(plan_key(PackedConv{.shape = std::bit_cast<ConvShape>(fields)}));
  }
  for (const PackedConv& conv : {PackedConv{}, PackedConv{.direction = Direction::kDataGradient},
                                 PackedConv{.dtype = DType::kFloat16}, PackedConv{.accumulate = true}}) {
    keys.insert(plan_key(conv));
  }
  EXPECT_EQ(keys.size(), sizeof(ConvShape) / sizeof(int) + 4);
}

}  // namespace
}  // namespace berth::kernels::cuda

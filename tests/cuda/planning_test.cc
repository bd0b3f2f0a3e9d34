// cuDNN plans convolutions for a described H100. That shows support and workspace, and neither speed nor results.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include "conv_shapes.h"
#include "h100.h"

namespace berth::kernels::cuda {
namespace {

TEST(H100, PlansOddConvolutions) {
  if (!cudnn_plans()) GTEST_SKIP() << kCudnnNeedsDriver;
  for (const ConvShape& shape : odd_conv_shapes()) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      for (const Direction direction : {Direction::kForward, Direction::kDataGradient, Direction::kWeightGradient}) {
        for (const bool accumulate : {false, true}) {
          if (accumulate && direction == Direction::kForward) continue;
          EXPECT_NO_THROW(plan_for_h100({direction, shape, dtype, accumulate}));
        }
      }
    }
  }
}

}  // namespace
}  // namespace berth::kernels::cuda

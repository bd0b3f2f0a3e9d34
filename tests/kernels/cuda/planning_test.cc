// cuDNN plans convolutions for a described H100. That shows support and workspace, and neither speed nor results.
#include <gmock/gmock.h>

#include "kernels/cuda/trial.h"
#include "tests/kernels/cuda/conv_shapes.h"
#include "tests/support/emulated_gpu/h100.h"

namespace berth::kernels::cuda {
namespace {

TEST(H100, PlansOddConvolutions) {
  if (!cudnn_plans()) GTEST_SKIP() << kCudnnNeedsDriver;
  for (const ConvShape& shape : odd_conv_shapes()) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
      for (const Direction direction : {Direction::kForward, Direction::kDataGradient, Direction::kWeightGradient}) {
        for (const bool accumulate : {false, true}) {
          if (accumulate && direction == Direction::kForward) continue;
          ConvPlans plans = plan_for_h100({direction, shape, dtype, accumulate});
          EXPECT_NO_THROW(untuned_pick(plans, SIZE_MAX));
        }
      }
    }
  }
}

ConvShape layer(int in, int out, int size, int stride, int groups = 1) {
  const ConvAxis axis = conv_axis(size, 3, stride, 1);
  return {16, in, out, groups, axis, axis};
}

TEST(H100, EveryCandidateBuildsWithinTheWorkspaceThatWasAnnounced) {
  if (!cudnn_plans()) GTEST_SKIP() << kCudnnNeedsDriver;
  for (const ConvShape& shape : {layer(16, 16, 160, 1), layer(64, 128, 80, 2), layer(96, 96, 40, 1, 4)}) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      for (const Direction direction : {Direction::kForward, Direction::kDataGradient, Direction::kWeightGradient}) {
        const PackedConv conv{direction, shape, dtype};
        SCOPED_TRACE(describe(conv));
        ConvPlans plans = plan_for_h100(conv);
        const PlanChoices& choices = plans.choices();
        EXPECT_GT(choices.contenders().size(), 1U);
        EXPECT_EQ(choices.contenders(workspace_cap(conv)), choices.contenders());
        EXPECT_EQ(choices.name(), plan_for_h100(conv).choices().name());
        if (dtype == DType::kFloat32) plans.forget_unbuilt();
        for (const size_t index : choices.ranking()) {
          // Compiling needs a card.
          if (choices.candidates()[index].compiled_at_run_time) continue;
          EXPECT_NO_THROW(plans.plan(index));
          EXPECT_FALSE(dtype == DType::kFloat32 && plans.uses_tensor_cores(index));
        }
      }
    }
  }
}

TEST(H100, NoWeightGradientSplitsItsSumWithoutRoomForTheParts) {
  if (!cudnn_plans()) GTEST_SKIP() << kCudnnNeedsDriver;
  ConvPlans plans = plan_for_h100({Direction::kWeightGradient, layer(16, 32, 320, 2), DType::kBFloat16});
  // cuDNN 9.19 ranks three such engines among its first 24, with a few hundred bytes for counters.
  for (const size_t index : plans.choices().contenders()) {
    const size_t workspace = plans.choices().candidates()[index].workspace;
    EXPECT_TRUE(workspace == 0 || workspace >= 16 * 32 * 9 * sizeof(float)) << workspace;
  }
}

TEST(H100, HasMoreCandidatesWithoutDeterminism) {
  if (!cudnn_plans()) GTEST_SKIP() << kCudnnNeedsDriver;
  const PackedConv conv{Direction::kWeightGradient, layer(64, 64, 80, 1), DType::kFloat32};
  EXPECT_GT(plan_for_h100(conv, false).choices().contenders().size(),
            plan_for_h100(conv).choices().contenders().size());
}

TEST(H100, AStemIsTimedAgainstTheEngineThatWouldRunIt) {
  if (!cudnn_plans()) GTEST_SKIP() << kCudnnNeedsDriver;
  const ConvAxis wide = conv_axis(224, 7, 2, 3);
  for (const ConvShape& shape : {layer(3, 16, 640, 2), ConvShape{128, 3, 64, 1, wide, wide}}) {
    ConvPlans plans = plan_for_h100({Direction::kWeightGradient, shape, DType::kBFloat16});
    const size_t workspace = plans.choices().need(plans.choices().ranking()).wanted;
    const int64_t x = int64_t{shape.batch} * shape.y.in * shape.x.in * shape.in_channels;
    const int64_t y = int64_t{shape.batch} * shape.y.out * shape.x.out * shape.out_channels;
    // The image as bytes and in 16 bits, and the result and its gradient.
    const auto operands = static_cast<size_t>(3 * x + 4 * y);
    EXPECT_GE(Trial::bytes({OwnPass::kWeightGradient, DType::kBFloat16, shape}, Trial::Purpose::kTiming, Card()),
              operands + workspace);
  }
}

constexpr size_t kMiB = size_t{1} << 20;

// The cap is 32 MiB.
PlanChoices offered(std::initializer_list<Candidate> candidates, size_t max_contenders) {
  PlanChoices choices(PackedConv{.shape = layer(32, 32, 20, 1)}, true);
  for (const Candidate& candidate : candidates) choices.offer(candidate, max_contenders);
  return choices;
}

std::pair<size_t, size_t> need_of(const PlanChoices& choices) {
  const ScratchNeed need = choices.need(choices.ranking());
  return {need.least, need.wanted};
}

TEST(PlanChoices, PicksTheBestRankedThatFits) {
  PlanChoices choices = offered({{50 * kMiB}, {80}, {90}, {80}, {10}}, 2);
  EXPECT_THAT(choices.ranking(), testing::ElementsAre(1, 2, 3, 0));
  EXPECT_THAT(choices.contenders(), testing::ElementsAre(1, 2));
  EXPECT_EQ(need_of(choices), std::pair(10UL, 80UL));
  const auto build = [](size_t /*index*/) {};
  EXPECT_EQ(choices.pick(choices.ranking(), SIZE_MAX, build), 1U);
  EXPECT_EQ(choices.pick(choices.ranking(), 79, build), 3U);
  EXPECT_THROW(choices.pick(choices.ranking(), 9, build), InvalidArgument);
}

TEST(PlanChoices, ExceedsTheCapOnlyForWantOfAnother) {
  EXPECT_EQ(need_of(offered({{90 * kMiB}, {40 * kMiB}, {50 * kMiB}}, 8)), std::pair(40 * kMiB, 40 * kMiB));
}

TEST(PlanChoices, BuildsOnlyWhatItNeedsAndDoesWithoutTheCompiler) {
  PlanChoices choices = offered({{0, true}, {20}, {10}}, 8);
  EXPECT_EQ(need_of(choices), std::pair(10UL, 10UL));
  PlanOrder built;
  const auto build = [&](size_t index) {
    built.push_back(index);
    if (index == 0) throw DeviceError("no compiler");
  };
  EXPECT_EQ(choices.pick(choices.ranking(), 10, build), 2U);
  EXPECT_EQ(need_of(choices), std::pair(10UL, 20UL));
  EXPECT_EQ(choices.pick(choices.ranking(), 20, build), 1U);
  EXPECT_THAT(built, testing::ElementsAre(0, 2, 1));
}

}  // namespace
}  // namespace berth::kernels::cuda

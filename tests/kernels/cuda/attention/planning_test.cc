// cuDNN plans and compiles the fused attention for a described H100. That shows that it recognises each graph, and the
// workspace. It shows neither speed nor results.
#include <gtest/gtest.h>

#include "kernels/cuda/attention/plan.h"
#include "kernels/cuda/attention/selector.h"
#include "tests/support/emulated_gpu/h100.h"

namespace berth::kernels::cuda {
namespace {

float log_sum = 0;

// The queries, keys and values are slices of one projection, as in MultiheadAttention.
AttentionCall call_for(const AttentionShape& shape, bool is_backward, float dropout = 0,
                       DType dtype = DType::kBFloat16) {
  const int64_t width = (shape.heads + shape.key_heads) * shape.depth + shape.key_heads * shape.value_depth;
  const auto heads = [&](int64_t tokens, int64_t depth, int64_t step) {
    return Heads{{nullptr, dtype}, tokens * step, depth, step};
  };
  const Heads y = heads(shape.queries, shape.value_depth, shape.heads * shape.value_depth);
  return {{{shape, heads(shape.queries, shape.depth, width), heads(shape.keys, shape.depth, width),
            heads(shape.keys, shape.value_depth, width), y, &log_sum, 1, dropout},
           y,
           heads(shape.queries, shape.depth, shape.heads * shape.depth),
           heads(shape.keys, shape.depth, shape.key_heads * shape.depth),
           heads(shape.keys, shape.value_depth, shape.key_heads * shape.value_depth)},
          is_backward};
}

// GPT-2 small at batch 16.
constexpr AttentionShape kGpt{16, 12, 12, 1024, 1024, 64, 64, true};

Support support_for(const AttentionShape& shape, bool trains, int generation = 9, float dropout = 0) {
  const AttentionBackward operands = call_for(shape, trains, dropout).operands;
  AttentionSelector selector(generation);
  return trains ? selector.support(operands) : selector.support(operands.forward);
}

TEST(AttentionSelection, CutsWhatCudnnsGridCannotHold) {
  EXPECT_TRUE(support_for({65535, 1, 1, 16, 16, 8, 8}, false).takes);
  EXPECT_TRUE(support_for({65536, 1, 1, 16, 16, 8, 8}, false).is_too_large);
  EXPECT_TRUE(support_for({1, 65536, 65536, 16, 16, 8, 8}, false).is_too_large);
}

TEST(AttentionSelection, LeavesASingleKeyToBlocks) {
  EXPECT_TRUE(support_for({64, 16, 16, 8192, 2, 8, 8}, false).takes);
  EXPECT_FALSE(support_for({64, 16, 16, 8192, 1, 8, 8}, false).takes);
}

TEST(AttentionSelection, KeepsHoppersGradientFromAHalfEmptyTileOfKeys) {
  constexpr AttentionShape kHalfEmpty{8, 12, 12, 576, 576, 64, 64};
  const Support refused = support_for(kHalfEmpty, true);
  EXPECT_FALSE(refused.takes || refused.is_too_large);
  EXPECT_FALSE(support_for({8, 12, 12, 640, 576, 64, 64, true}, true).takes);

  EXPECT_TRUE(support_for(kHalfEmpty, false).takes);
  EXPECT_TRUE(support_for(kHalfEmpty, true, 8).takes);
  EXPECT_TRUE(support_for({8, 12, 12, 576, 576, 64, 64, true}, true).takes);
  EXPECT_TRUE(support_for({8, 12, 12, 577, 577, 64, 64}, true).takes);
}

TEST(AttentionSelection, GivesBlackwellOnlyADropoutThatFourBitsCanDraw) {
  EXPECT_FALSE(support_for(kGpt, false, 10, 0.05F).takes);
  EXPECT_TRUE(support_for(kGpt, false, 10, 0.125F).takes);
  EXPECT_TRUE(support_for(kGpt, false, 9, 0.05F).takes);
}

class AttentionOnAnH100 : public testing::Test {
 protected:
  void SetUp() override {
    if (!cudnn_plans()) GTEST_SKIP() << kCudnnNeedsDriver;
  }
};

TEST_F(AttentionOnAnH100, PlansBothPassesOfAGpt) {
  for (const bool is_backward : {false, true}) {
    const AttentionCall call = call_for(kGpt, is_backward);
    AttentionPlan plan(call, name_h100);
    const size_t announced = plan.workspace();
    ASSERT_NO_THROW(plan.get());
    EXPECT_EQ(plan.workspace(), announced);
    EXPECT_LE(announced, is_backward ? workspace_cap(call) : 4096);
    // It is the deterministic form, which keeps the scores' gradients.
    EXPECT_EQ(announced >= size_t{16} * 12 * 1024 * 1024 * 2, is_backward);
  }
}

TEST_F(AttentionOnAnH100, AGradientThatNeedNotRepeatKeepsNoScores) {
  AttentionCall call = call_for(kGpt, true);
  call.is_deterministic = false;
  AttentionPlan plan(call, name_h100);
  ASSERT_NO_THROW(plan.get());
  EXPECT_LE(plan.workspace(), 4096U);
}

TEST_F(AttentionOnAnH100, PlansDropoutGroupedHeadsUnequalDepthsAndAnOffset) {
  for (const bool is_backward : {false, true}) {
    for (const AttentionCall& call : {call_for({2, 8, 2, 139, 157, 32, 64}, is_backward, 0.1F, DType::kFloat16),
                                      call_for({1, 4, 1, 139, 157, 192, 128, true, 18}, is_backward)}) {
      EXPECT_NO_THROW(AttentionPlan(call, name_h100).get());
    }
  }
}

TEST_F(AttentionOnAnH100, InferenceSharesItsKernelsAmongLengths) {
  const auto kernels = std::make_shared<KernelCache>();
  std::vector<std::clock_t> times;
  for (const int64_t length : {1024, 1000}) {
    AttentionCall call = call_for({8, 12, 12, length, length, 64, 64, true}, false);
    call.operands.forward.log_sums = nullptr;
    AttentionPlan plan(call, name_h100, kernels);
    const std::clock_t start = std::clock();
    ASSERT_NO_THROW(plan.get());
    times.push_back(std::clock() - start);
  }
  EXPECT_LT(times[1] * 5, times[0]);
}

TEST_F(AttentionOnAnH100, ADepthThatCudnnLacksIsAnError) {
  EXPECT_THROW(AttentionPlan(call_for({2, 2, 2, 64, 64, 20, 20}, false), name_h100).get(), DeviceError);
}

}  // namespace
}  // namespace berth::kernels::cuda

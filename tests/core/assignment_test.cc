// Writes that autograd follows, retained graphs, and the mistakes that indexing refuses. The op table has the values.
#include <gmock/gmock.h>

#include "berth/berth.h"
#include "tests/support/errors.h"

namespace berth {
namespace {

using testing::ElementsAre;

Tensor leaf(const std::vector<float>& values) { return constant(values, {std::ssize(values)}).set_requires_grad(); }

TEST(Assignment, EveryHandleAndViewSeesTheChange) {
  const Tensor x = zeros({2, 3});
  const Tensor row = x[1];
  x += arange(3);
  x[0] = 5;
  x[{1, from_integers({0, -1}, {2})}] -= 1;
  x[x == 5] = constant({7, 8, 9}, {3});
  EXPECT_THAT(x.to_vector(), ElementsAre(7, 8, 9, -1, 1, 1));
  EXPECT_THAT(row.to_vector(), ElementsAre(-1, 1, 1));

  x[{0, Slice(1)}] += x[{0, Slice(0, -1)}];
  EXPECT_THAT(x[0].to_vector(), ElementsAre(7, 15, 17)) << "the operand is read before it is written over";

  Tensor other = x[0];
  other = x[1];
  x.clone().fill(0);
  const Tensor copy = x[arange(1)];
  Tensor{copy} += 1;
  EXPECT_THAT(copy.to_vector(), ElementsAre(8, 16, 18));
  EXPECT_THAT(x[0].to_vector(), ElementsAre(7, 15, 17)) << "neither a variable nor a copy writes through";
}

TEST(Assignment, ALoopThatFillsABufferHasItsGradient) {
  const Tensor w = leaf({2});
  const Tensor states = ones({4, 1});
  const Tensor total = zeros({});
  for (int t = 1; t < 4; ++t) {
    states[t] = states[t - 1] * w;
    total += sum(states[t]);
  }
  (total + sum(states)).backward();
  EXPECT_EQ(total.item(), 2 + 4 + 8);
  EXPECT_EQ(w.grad().item(), 2 * (1 + 4 + 12));
}

TEST(Assignment, AResidualMayChangeWhatAnOpSaved) {
  const Tensor w = leaf({3});
  const Tensor h = w * 1;
  h += h * h;
  h.backward();
  EXPECT_EQ(w.grad().item(), 7);
}

TEST(Assignment, ParametersChangeOnlyOutsideAutograd) {
  const Tensor w = leaf({1, 2});
  sum(w * w).backward();
  EXPECT_ERROR(InvalidArgument, w -= 1, "-=", "leaf", "NoGradScope");
  EXPECT_ERROR(InvalidArgument, w[0] = 0, "leaf", "NoGradScope");
  w.grad() *= 0.25;
  const Tensor stale = sum(w * w);
  {
    const NoGradScope no_grad;
    w -= w.grad();
  }
  EXPECT_THAT(w.to_vector(), ElementsAre(0.5, 1));
  EXPECT_ERROR(InvalidArgument, stale.backward(), "changed in place");
  sum(w).backward();
  EXPECT_THAT(w.grad().to_vector(), ElementsAre(1.5, 2));
}

TEST(Assignment, AnotherViewOfWrittenMemoryIsRefusedByBackward) {
  const Tensor w = leaf({1, 2});
  const Tensor h = w * 2;
  const Tensor earlier = h[0];
  h *= w;
  EXPECT_ERROR(InvalidArgument, earlier.backward(), "another view");
  sum(h).backward();
  EXPECT_THAT(w.grad().to_vector(), ElementsAre(4, 8));

  const Tensor buffer = zeros({2, 2});
  buffer[0][1] = w[0];
  EXPECT_ERROR(InvalidArgument, (sum(buffer) + sum(w)).backward(), "another view");
}

TEST(Assignment, ARetainedGraphGivesItsGradientAgain) {
  const Tensor w = leaf({3});
  const Tensor shared = w * w;
  (shared * 2).backward({}, /*retain_graph=*/true);
  (shared * shared).backward();
  EXPECT_EQ(w.grad().item(), 12 + 108);
  EXPECT_ERROR(InvalidArgument, shared.backward(), "retain_graph");
}

TEST(Assignment, MistakesAreNamed) {
  const Tensor x = zeros({2, 3});
  const Tensor counts = arange(3);
  EXPECT_ERROR(InvalidArgument, x[2], "index: ", "[2, 3]", "no index 2");
  EXPECT_ERROR(InvalidArgument, (x[{0, 0, 0}]), "index: ", "3 axes");
  EXPECT_ERROR(InvalidArgument, x[counts - 3], "index: ", "-3", "below 2");
  EXPECT_ERROR(InvalidArgument, x[counts > 0], "index: ", "mask", "[3]", "[2]");
  EXPECT_ERROR(InvalidArgument, x[x], "index: ", "float32");
  EXPECT_ERROR(InvalidArgument, (x[{arange(2), counts}]), "index: ", "do not broadcast");
  EXPECT_ERROR(InvalidArgument, x[Slice({}, {}, -1)], "step", "flip");
  EXPECT_ERROR(InvalidArgument, x[0] = x, "[2, 3]", "broadcasts to [3]");
  EXPECT_ERROR(InvalidArgument, counts += 0.5, "+=", "int32", "floating");
  EXPECT_ERROR(InvalidArgument, broadcast_to(x[0], {2, 3}) += x, "share memory");
  EXPECT_ERROR(InvalidArgument, topk(x, 4), "topk", "4", "3");
  EXPECT_ERROR(InvalidArgument, scatter(x, 1, unsqueeze(counts, 0), zeros({1, 2})), "scatter", "[1, 2]", "[1, 3]");
  EXPECT_ERROR(InvalidArgument, one_hot(counts, 2), "one_hot", "below 2");
  EXPECT_ERROR(InvalidArgument, pad(x, 0, 2, 0, PadMode::kReflect), "pad", "0 to 1");
  EXPECT_ERROR(InvalidArgument, einsum("ij,jk", {x, x}), "einsum", "3 and 2 for 'j'");
  EXPECT_ERROR(InvalidArgument, einsum("ij->k", {x}), "einsum", "'k'");
  EXPECT_ERROR(InvalidArgument, einsum("i..j", {x}), "einsum", "malformed");
}

}  // namespace
}  // namespace berth

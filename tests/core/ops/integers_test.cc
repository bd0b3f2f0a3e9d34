// Int64 and bool, at values that neither float32 nor the table's doubles hold.
#include <sstream>

#include "tests/core/capture/fixture.h"

namespace berth {
namespace {

using testing::ElementsAre;

constexpr int64_t kHuge = (int64_t{1} << 62) + 1;

Tensor int64s(const std::vector<int64_t>& values) { return from_integers(values, {std::ssize(values)}); }

std::string printed(const Tensor& x) {
  std::ostringstream out;
  out << x;
  return out.str();
}

using Integers = test::OnEachDevice;
ON_EACH_DEVICE(Integers);

TEST_P(Integers, Int64ArithmeticIsExact) {
  const Tensor x = int64s({kHuge, -kHuge, 3});
  EXPECT_THAT((x + 1).to_int64s(), ElementsAre(kHuge + 1, 1 - kHuge, 4));
  EXPECT_THAT((arange(3) - x).to_int64s(), ElementsAre(-kHuge, kHuge + 1, -1));
  EXPECT_THAT((x * 4).to_int64s(), ElementsAre(4, -4, 12)) << "it wraps around";
  EXPECT_THAT((arange(2) + kHuge).to_int64s(), ElementsAre(kHuge, kHuge + 1));
  EXPECT_THAT(maximum(x, kHuge - 1).to_int64s(), ElementsAre(kHuge, kHuge - 1, kHuge - 1));
  EXPECT_THAT(minimum(x, 2).to_int64s(), ElementsAre(2, -kHuge, 2));
  EXPECT_THAT((x > kHuge - 1).to_integers(), ElementsAre(1, 0, 0));
  EXPECT_THAT((x == kHuge - 1).to_integers(), ElementsAre(0, 0, 0));
  EXPECT_THAT(where(x < 0, kHuge + 2, x).to_int64s(), ElementsAre(kHuge, kHuge + 2, 3));
  EXPECT_THAT(masked_fill(x, x == 3, -1).to_int64s(), ElementsAre(kHuge, -kHuge, -1));
  EXPECT_THAT((x / 2).to_vector(), ElementsAre(0x1p61F, -0x1p61F, 1.5F));
  EXPECT_EQ(printed(x), "[4611686018427387905 -4611686018427387905 3]");

  // Whole lanes take other code than single elements.
  const Tensor many = arange(kHuge, kHuge + 150, 1, DType::kInt64);
  EXPECT_EQ((many - kHuge).to_integers(), arange(150).to_integers());
  EXPECT_EQ(cast(many - kHuge, DType::kFloat32).to_vector(), arange(150).to_vector());
  EXPECT_EQ(cast(arange(150, DType::kFloat32), DType::kInt64).to_integers(), arange(150).to_integers());
}

TEST_P(Integers, Int64IsMovedFoldedAndSortedExactly) {
  const Tensor x = from_integers({kHuge, kHuge + 1, -kHuge, int64_t{1} << 31, 1, -1}, {2, 3});
  EXPECT_THAT(transpose(x, 0, 1)[0].to_int64s(), ElementsAre(kHuge, int64_t{1} << 31));
  EXPECT_THAT(concat({x[0], pad(x[1], 0, 1, 0, 7)}, 0)[Slice(2, 4)].to_int64s(), ElementsAre(-kHuge, 7));
  EXPECT_THAT(x[0][int64s({-1, 1})].to_int64s(), ElementsAre(-kHuge, kHuge + 1));
  EXPECT_THAT(sum(x, 0).to_int64s(), ElementsAre(kHuge + (int64_t{1} << 31), kHuge + 2, -kHuge - 1));
  EXPECT_THAT(max(x).to_int64s(), ElementsAre(kHuge + 1));
  EXPECT_THAT(argmax(x, 1).to_integers(), ElementsAre(1, 0));
  EXPECT_THAT(argmin(x, 0).to_integers(), ElementsAre(1, 1, 0));
  EXPECT_THAT(cumsum(x, 0)[1].to_int64s(), ElementsAre(kHuge + (int64_t{1} << 31), kHuge + 2, -kHuge - 1));
  EXPECT_THAT(sort(flatten(x)).values.to_int64s(), ElementsAre(-kHuge, -1, 1, int64_t{1} << 31, kHuge, kHuge + 1));
  EXPECT_THAT(topk(flatten(x), 3).indices.to_integers(), ElementsAre(1, 0, 3));
  EXPECT_THAT(scatter_add(x[0], 0, int64s({2, 2}), x[0]).to_int64s(), ElementsAre(kHuge, kHuge + 1, kHuge + 1));
  x[{1, 1}] = kHuge;
  x[1] += 2;
  EXPECT_THAT(x[1].to_int64s(), ElementsAre((int64_t{1} << 31) + 2, kHuge + 2, 1));

  std::vector<int64_t> column(2);
  const Tensor strided = x[{Slice(), 1}];
  copy_to_host({&strided, 1})[0].read(std::as_writable_bytes(std::span(column)));
  EXPECT_THAT(column, ElementsAre(kHuge + 1, kHuge + 2));
}

TEST_P(Integers, Int64ThatDoesNotFitIsNeverTakenForAnotherValue) {
  const Tensor x = int64s({int64_t{1} << 32, -kHuge});
  EXPECT_THAT(cast(x, DType::kInt32).to_integers(), ElementsAre(INT32_MAX, INT32_MIN));
  EXPECT_ERROR(InvalidArgument, x.to_integers(), "4294967296", "to_int64s");
  EXPECT_ERROR(InvalidArgument, index_select(ones({3}), 0, x[Slice(0, 1)]).to_vector(), "index_select", "below 3");
  EXPECT_ERROR(InvalidArgument, arange(0, kHuge, kHuge / 2), "arange", "int64");
  EXPECT_ERROR(InvalidArgument, exp(x), "exp", "int64", "floating");
  EXPECT_ERROR(InvalidArgument, attention(ones({2, 2}), ones({2, 2}), ones({2, 2}), {.mask = x}), "attention", "int64");
  EXPECT_FLOAT_EQ(cross_entropy(zeros({2, 4}), int64s({3, -100})).item(), std::log(4.0F));
}

TEST_P(Integers, BoolHoldsOnlyTruth) {
  const Tensor mask = cast(constant({0.25F, 0, -3, NAN}, {4}), DType::kBool);
  EXPECT_EQ(printed(mask), "[True False True True]");
  EXPECT_THAT(cast(int64s({int64_t{1} << 40, 0, -1}), DType::kBool).to_integers(), ElementsAre(1, 0, 1));
  EXPECT_THAT(full({1}, -0.5, DType::kBool).to_integers(), ElementsAre(1));
  EXPECT_THAT(pad(mask, 0, 1, 0, 9).to_integers(), ElementsAre(1, 1, 0, 1, 1));
  EXPECT_THAT(sum(mask).to_integers(), ElementsAre(3));
  EXPECT_THAT(where(mask, 1, 2).to_integers(), ElementsAre(1, 2, 1, 1));
  EXPECT_THAT(arange(4)[mask].to_integers(), ElementsAre(0, 2, 3));
  EXPECT_THAT(nonzero(reshape(mask, {2, 2})).to_integers(), ElementsAre(0, 0, 1, 0, 1, 1));
  for (const Tensor& each :
       {logical_not(mask), logical_and(mask, mask), any(mask), all(mask), tril(unsqueeze(mask, 0))}) {
    EXPECT_EQ(each.dtype(), DType::kBool);
  }
  EXPECT_ERROR(InvalidArgument, gather(ones({4}), 0, mask), "gather", "bool");

  const Tensor values = reshape(arange(4, DType::kFloat32), {4, 1});
  EXPECT_FLOAT_EQ(attention(zeros({1, 1}), values, values, {.mask = mask}).item(), 5 / 3.0F);
}

TEST(SharedIntegers, GoThroughPointersAndDlpack) {
  int64_t numbers[] = {kHuge, -1};
  bool truths[] = {false, true};
  EXPECT_THAT(from_dlpack(to_dlpack(wrap(numbers, {2}))).to_int64s(), ElementsAre(kHuge, -1));
  EXPECT_THAT(elements<const bool>(from_dlpack(to_dlpack(wrap(truths, {2})))), ElementsAre(false, true));
}

}  // namespace
}  // namespace berth

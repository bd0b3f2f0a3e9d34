#include "berth/train/pipeline.h"

#include <gmock/gmock.h>

#include <atomic>
#include <fstream>
#include <latch>
#include <numeric>
#include <set>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/host/log.h"
#include "berth/placement/scope.h"
#include "berth/train/module.h"
#include "berth/train/tfrecord.h"
#include "tests/support/errors.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/test_device.h"

namespace berth {
namespace {

using Numbers = std::vector<int64_t>;
using testing::ElementsAre;

Pipeline<int64_t> range(int64_t count) {
  return {count, [](int64_t i) { return i; }};
}

template <class Item>
std::vector<Item> all_of(const Pipeline<Item>& pipeline) {
  std::vector<Item> items;
  for (const Item& item : pipeline) items.push_back(item);
  EXPECT_EQ(std::ssize(items), pipeline.size());
  return items;
}

TEST(Pipeline, BatchesTheRowsOfTensorsOnTheLoopsDevice) {
  const DeviceScope on(test::test_device());
  const auto rows = from_tensors(constant({0, 1, 2, 3, 4, 5}, {3, 2}), constant({7, 8, 9}, {3}));
  std::vector<std::vector<float>> seen;
  for (const auto& [images, labels] : rows.batch(2).prefetch(2)) {
    EXPECT_EQ(images.device(), test::test_device());
    EXPECT_EQ(images.shape(), (Shape{labels.size(0), 2}));
    seen.insert(seen.end(), {images.to_vector(), labels.to_vector()});
  }
  EXPECT_EQ(seen, (std::vector<std::vector<float>>{{0, 1, 2, 3}, {7, 8}, {4, 5}, {9}}));
  EXPECT_EQ(rows.batch(2, LastBatch::kDrop).size(), 1);
  EXPECT_ERROR(InvalidArgument, from_tensors(zeros({3}), zeros({2, 3})), "[3] and [2, 3]");
}

TEST(Pipeline, MapsOnTheCpuWithoutGradients) {
  const DeviceScope on(test::test_device());
  const Tensor weight = full({}, 2).set_requires_grad();
  const auto scale = [&](const Tensor& x) { return std::pair(x * weight, current_device().type()); };
  const auto [scaled, device] = all_of(from_tensors(constant({4}, {1})).map(scale)).at(0);
  EXPECT_EQ(scaled.item(), 8);
  EXPECT_FALSE(scaled.requires_grad());
  EXPECT_EQ(device, "CPU");
}

TEST(Pipeline, SplitsIntoPartsThatNeverMix) {
  const auto source = range(50);
  const auto [train, validation] = source.split(0.8);
  const Numbers held_out = all_of(validation);
  ASSERT_EQ(held_out.size(), 10);
  EXPECT_TRUE(std::ranges::is_sorted(held_out));
  EXPECT_LT(held_out[0], 40) << "they are drawn at random";
  EXPECT_NE(all_of(source.split(0.8, 1).second), held_out);
  for (int epoch = 0; epoch < 3; ++epoch) {
    EXPECT_EQ(all_of(validation), held_out);
    std::set<int64_t> all(held_out.begin(), held_out.end());
    for (const int64_t item : train.shuffle()) EXPECT_TRUE(all.insert(item).second);
    EXPECT_EQ(all.size(), 50);
  }
  EXPECT_ERROR(InvalidArgument, source.split(80), "split: ", "80", "between 0 and 1");
  EXPECT_ERROR(InvalidArgument, source.split(0.999), "split: ", "50 items");
  EXPECT_ERROR(InvalidArgument, source.shuffle().split(0.8), "split: ", "Split first");
  EXPECT_ERROR(InvalidArgument, source.shuffle().skip(40), "skip: ", "split()");
  EXPECT_ERROR(InvalidArgument, source.shuffle().batch(5).skip(8), "skip: ", "split()");
  const auto fixed = source.shuffle().epoch(0);
  EXPECT_EQ(all_of(fixed.skip(40)), all_of(fixed.skip(40)));
}

TEST(Pipeline, CollatesEachKindOfPart) {
  const auto parts = range(2).map([](int64_t i) { return std::tuple(i, std::pair(i * 0.5, std::to_string(i))); });
  const auto [integers, rest] = all_of(parts.batch(5)).at(0);
  EXPECT_EQ(integers.dtype(), DType::kInt32);
  EXPECT_THAT(integers.to_vector(), ElementsAre(0, 1));
  EXPECT_THAT(std::get<0>(rest).to_vector(), ElementsAre(0, 0.5));
  EXPECT_THAT(std::get<1>(rest), ElementsAre("0", "1"));
  EXPECT_EQ(all_of(parts.map([](auto i, const auto& /*rest*/) { return i + 1; })), (Numbers{1, 2}));
  EXPECT_EQ(all_of(parts.map([](auto i, const auto&, Random& random) { return i + random.below(1); })),
            (Numbers{0, 1}));
}

TEST(Pipeline, SelectsWithoutMakingTheRest) {
  int made = 0;
  const auto counted = range(10).map([&](int64_t i) { return ++made, i; });
  EXPECT_EQ(all_of(counted.skip(2).take(7).shard(3, 0)), (Numbers{2, 5, 8}));
  EXPECT_EQ(made, 3);
  EXPECT_EQ(all_of(counted.shard(3, 1)), (Numbers{1, 4, 7}));
  EXPECT_EQ(counted.take(11).size(), 10);
  EXPECT_TRUE(all_of(counted.skip(11).shuffle().batch(2).prefetch(1)).empty());
}

TEST(Pipeline, OrderDependsOnSeedAndEpochAlone) {
  const auto drawn = [](const Pipeline<int64_t>& source, uint64_t seed, int workers) {
    return source.shuffle(50, seed).map([](int64_t i, Random& random) { return i * 1000 + random.below(1000); },
                                        {.workers = workers});
  };
  const Pipeline<int64_t> source = range(200);
  const Numbers first = all_of(drawn(source, 1, 0));
  const Numbers second = all_of(drawn(source, 1, 0));
  EXPECT_NE(first, second);
  EXPECT_EQ(first, all_of(drawn(range(200), 1, 3)));
  EXPECT_NE(first, all_of(drawn(range(200), 2, 0)));
  EXPECT_EQ(Numbers(second.begin() + 150, second.end()), all_of(drawn(source, 1, 2).epoch(1).skip(150)));
  // A sample draws the same wherever it comes, and anew in each epoch.
  EXPECT_THAT(all_of(drawn(range(200), 2, 0)), testing::UnorderedElementsAreArray(first));
  EXPECT_FALSE(std::is_permutation(first.begin(), first.end(), second.begin()));
}

TEST(Pipeline, ASourceThatIsMadeAnewGoesOnWithTheEpochs) {
  Numbers numbers(40);
  std::iota(numbers.begin(), numbers.end(), 0);
  const auto draw = [](int64_t /*i*/, Random& random) { return random.below(1000); };
  const std::function<Pipeline<int64_t>()> makers[] = {
      [] { return range(40).shuffle(); }, [&] { return from_items(numbers).map(draw).prefetch(2); },
      [] {
        return from_tensors(arange(40)).shuffle().map([](const Tensor& x) { return static_cast<int64_t>(x.item()); });
      }};
  for (const auto& make : makers) {
    seed_weights(0);
    const Pipeline<int64_t> kept = make();
    const std::vector<Numbers> epochs{all_of(kept), all_of(kept), all_of(kept)};
    EXPECT_NE(epochs[0], epochs[1]);
    for (const Numbers& expected : epochs) EXPECT_EQ(all_of(make()), expected);
    seed_weights(0);
    EXPECT_EQ(all_of(make()), epochs[0]);
  }

  // Other data starts at epoch 0, so two sources that are shuffled alike stay in step.
  Numbers doubled = numbers;
  for (int64_t& number : doubled) number *= 2;
  const Numbers order = all_of(from_items(numbers).shuffle());
  EXPECT_EQ(all_of(from_items(doubled).shuffle())[7], 2 * order[7]);
}

TEST(Pipeline, ASeededSourceThatIsMadeAnewRepeatsAndSaysSo) {
  seed_weights(0);
  std::vector<std::string> warnings;
  const LogSink before = set_log_sink([&](LogLevel /*level*/, std::string_view text) { warnings.emplace_back(text); });
  const Numbers first = all_of(range(40).shuffle(40, 7));
  for (int i = 0; i < 5; ++i) EXPECT_EQ(all_of(range(40).shuffle(40, 7).epoch(0)), first);
  EXPECT_EQ(all_of(range(40).shuffle(40, 7)), first);
  EXPECT_TRUE(warnings.empty());
  for (int i = 0; i < 5; ++i) EXPECT_EQ(all_of(range(40).shuffle(40, 7)), first);
  set_log_sink(before);
  EXPECT_THAT(warnings, ElementsAre(testing::HasSubstr("repeats the order of epoch 0")));
}

TEST(Pipeline, TheFingerprintFollowsTheItemsAndNotTheirFolder) {
  const auto of = [](const auto& pipeline) { return pipeline.describe().fingerprint; };
  const test::ScratchFolder one;
  const test::ScratchFolder other;
  const uint64_t files = of(from_files({one.write("a", "text")}));
  EXPECT_EQ(of(from_files({other.write("a", "text")})), files);
  EXPECT_NE(of(from_files({other.write("a", "more text")})), files);
  using Items = std::vector<std::pair<std::string, std::vector<float>>>;
  EXPECT_EQ(of(from_items(Items{{"a", {1, 2}}})), of(from_items(Items{{"a", {1, 2}}})));
  EXPECT_NE(of(from_items(Items{{"a", {1, 2}}})), of(from_items(Items{{"a", {1, 3}}})));
  EXPECT_NE(of(from_items(Numbers{1, 2})), of(from_items(Numbers{2, 1})));
}

TEST(Pipeline, ShufflesWithinItsBuffer) {
  const Numbers order = all_of(range(500).shuffle(10));
  int64_t furthest_ahead = 0;
  for (int64_t i = 0; i < 500; ++i) furthest_ahead = std::max(furthest_ahead, order[i] - i);
  EXPECT_EQ(furthest_ahead, 9);
  EXPECT_EQ(std::set(order.begin(), order.end()).size(), 500);
}

TEST(Pipeline, ShardsOfAShuffleCoverEachEpoch) {
  const Pipeline<int64_t> source = range(31).shuffle();
  for (int epoch = 0; epoch < 2; ++epoch) {
    std::set<int64_t> seen;
    for (int shard = 0; shard < 4; ++shard) {
      for (const int64_t i : source.shard(4, shard)) EXPECT_TRUE(seen.insert(i).second);
    }
    EXPECT_EQ(seen.size(), 31);
  }
}

TEST(Pipeline, CacheMakesEachItemOnce) {
  std::atomic<int> made = 0;
  const auto cached = range(40).map([&](int64_t i) { return ++made, i; }, {.workers = 3}).cache().shuffle();
  const Numbers first = all_of(cached);
  EXPECT_NE(first, all_of(cached));
  EXPECT_EQ(made, 40);
}

TEST(Pipeline, MapRunsOnSeveralThreads) {
  std::latch all_started(3);
  const auto meet = [&](int64_t i) { return all_started.arrive_and_wait(), i; };
  EXPECT_EQ(all_of(range(3).map(meet, {.workers = 3})), (Numbers{0, 1, 2}));
}

TEST(Pipeline, ErrorsNameTheSample) {
  const auto failing = [](const auto& error) {
    return range(20).shuffle().map([=](int64_t i) { return i == 7 ? throw error : i; }).batch(4).prefetch(2);
  };
  EXPECT_ERROR(FileError, all_of(failing(FileError("gone"))), "sample 7: gone");
  try {
    all_of(failing(std::out_of_range("too far")));
    ADD_FAILURE();
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(), "sample 7: too far");
    EXPECT_THROW(std::rethrow_if_nested(error), std::out_of_range);
  }
  const auto ragged = range(9).skip(1).map([](int64_t i) { return zeros({i == 6 ? 3 : 2}); });
  EXPECT_ERROR(InvalidArgument, all_of(ragged.batch(4)), "sample 6: batch: its tensor is float32 [3]");
  EXPECT_ERROR(InvalidArgument, all_of(from_items(Numbers{0, 1L << 31}).batch(2)), "sample 1: batch: its number");
}

TEST(Pipeline, RefusesBadArguments) {
  EXPECT_THROW(range(-1), InvalidArgument);
  EXPECT_THROW(range(1).batch(0), InvalidArgument);
  EXPECT_THROW(range(1).shuffle(0), InvalidArgument);
  EXPECT_THROW(range(1).shard(2, 2), InvalidArgument);
  EXPECT_THROW(range(1).skip(-1), InvalidArgument);
  EXPECT_THROW(range(1).prefetch(1 << 20), InvalidArgument);
}

TEST(Pipeline, ReadsFiles) {
  const test::ScratchFolder folder;
  std::ofstream(folder.path() / "a") << "first";
  const auto files = from_files({folder.path() / "a", folder.path() / "absent"});
  EXPECT_EQ(all_of(files.take(1)).at(0).bytes, "first");
  EXPECT_ERROR(FileError, all_of(files), "absent: cannot be read");
}

TEST(Pipeline, ReadsShardsOfRecordsInAnyOrder) {
  const test::ScratchFolder folder;
  const auto write = [&](const char* name, Compression compression, const std::vector<std::string>& records) {
    TfRecordWriter writer(folder.path() / name, compression);
    for (const std::string& record : records) writer.write(record);
  };
  write("0.record", Compression::kNone, {"1", "", "333"});
  write("1.record", Compression::kNone, {});
  write("2.record", Compression::kGzip, {"4", "five"});
  const auto records = from_tfrecords(folder.path() / "*.record");
  EXPECT_THAT(all_of(records), ElementsAre("1", "", "333", "4", "five"));
  EXPECT_THAT(all_of(records.shuffle().prefetch(2)), testing::UnorderedElementsAre("1", "", "333", "4", "five"));
  EXPECT_ERROR(Error, all_of(records.skip(2).map([](const std::string& text) { return std::stoi(text); })),
               "2.record: record 1 at offset 17: stoi");
  std::filesystem::resize_file(folder.path() / "0.record", 40);
  EXPECT_ERROR(FileError, all_of(records), "0.record: record 2 at offset 33: the file ends");
  EXPECT_THROW(from_tfrecords(folder.path() / "0.record"), FileError);
}

}  // namespace
}  // namespace berth

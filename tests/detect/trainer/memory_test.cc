// A run's share of the host's memory.
#include "berth/core/host_tensor.h"
#include "berth/detect/batches.h"
#include "detect/loader/cache_budget.h"
#include "host/memory_claims.h"
#include "tests/detect/trainer/fixture.h"

namespace berth::detect {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
// Of the fixture's eleven images, which are square.
constexpr size_t kCacheBytes = size_t{11} * 32 * 32 * 3;

size_t own_claims() {
  size_t bytes = 0;
  for (const MemoryClaim& claim : memory_claims(host_memory_resource()))
    bytes += claim.pid == getpid() ? claim.bytes : 0;
  return bytes;
}

class RunsUnderALimit : public Runs {
 protected:
  ~RunsUnderALimit() override { change_memory_limit("CPU", std::nullopt, std::nullopt); }

  // The run's folder, and what the limit counted beside the pool.
  std::pair<fs::path, size_t> train_within(size_t limit) {
    change_memory_limit("CPU", std::nullopt, limit);
    size_t outside = 0;
    const auto on_epoch = [&](const EpochResult& /*epoch*/) {
      const AllocatorStats stats = current_device().allocator().stats();
      EXPECT_LE(stats.reserved + stats.outside, limit);
      outside = stats.outside;
    };
    const fs::path folder = train(options_, {.on_epoch = on_epoch}).folder;
    return {folder, outside};
  }
};

TEST_F(RunsUnderALimit, CountTheCacheOrGoWithoutItAndEndWithTheSameWeights) {
  const fs::path unlimited = train(options_).folder;
  release_cached_memory(current_device());
  const auto [roomy, cached] = train_within(resident_bytes() + 512 * kMiB);
  EXPECT_EQ(cached, kCacheBytes);
  expect_same_outcome(roomy, unlimited);
  EXPECT_EQ(MemoryCharge::total(), 0);

  // The step fits, and a cache of any size that the user asks for does not fit beside it.
  options_.cache = "4GiB";
  const auto [tight, uncached] = train_within(100 * kMiB);
  EXPECT_EQ(uncached, 0);
  expect_same_outcome(tight, unlimited);
}

TEST_F(Runs, ASnapshotThatAvoidsTheCopyReadsTheLiveTensor) {
  const Tensor values = ones({2, 3});
  const std::vector<Tensor> column{slice(values, 1, 1, 2)};
  const HostTensor copied = copy_to_host(column)[0];
  const HostTensor live = copy_to_host(column, HostCopy::kAvoid)[0];
  column[0].fill(2);
  std::vector<float> read(2);
  copied.read(std::as_writable_bytes(std::span(read)));
  EXPECT_EQ(read, std::vector<float>(2, 1));
  live.read(std::as_writable_bytes(std::span(read)));
  EXPECT_EQ(read, std::vector<float>(2, 2));
}

TEST_F(Runs, ClaimTheirCacheUntilItIsFull) {
  options_.epochs = 1;
  std::vector<size_t> claimed;
  train(options_, {.on_start = [&](const TrainingPlan& /*plan*/) { claimed.push_back(own_claims()); },
                   .on_epoch = [&](const EpochResult& /*epoch*/) { claimed.push_back(own_claims()); }});
  EXPECT_THAT(claimed, ::testing::ElementsAre(kCacheBytes, 0));
}

TEST(CacheBudget, LeavesOtherJobsTheirClaimsAndTheirCardsShare) {
  const int64_t alone = default_cache_bytes();
  const LocalSocket other_job = claim_memory(host_memory_resource(), alone / 2);
  EXPECT_LT(default_cache_bytes(), alone / 4 * 3);

  EXPECT_EQ(cache_share(1600, 1, 8), 100);
  EXPECT_EQ(cache_share(1600, 4, 8), 400);
  EXPECT_EQ(cache_share(1600, 2, 0), 800) << "the driver lists no card";
}

}  // namespace
}  // namespace berth::detect

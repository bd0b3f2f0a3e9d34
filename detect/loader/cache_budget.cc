#include "detect/loader/cache_budget.h"

#include <fmt/core.h>

#include <algorithm>

#include "berth/allocator/allocator.h"
#include "berth/host/log.h"
#include "berth/kernels/nvml.h"
#include "berth/placement/config.h"
#include "berth/placement/devices.h"
#include "detect/loader/shared_images.h"
#include "host/memory_claims.h"

namespace berth::detect {
namespace {

int64_t automatic_bytes(int job_ranks) {
  const int64_t bytes = default_cache_bytes();
  if (current_device().type() != "GPU") return bytes;
  return std::min(bytes, cache_share(host_memory_budget().capacity, job_ranks, kernels::all_card_statuses().size()));
}

// What the CPU's limit leaves, after the step, the batches under way and all that the process holds beside its pool.
int64_t spare_bytes(const CacheBudget::Run& run) {
  const auto step = static_cast<int64_t>(run.step_bytes());
  release_cached_memory(current_device());
  const AllocatorStats pool = current_device().allocator().stats();
  const int64_t beside = std::max<int64_t>(static_cast<int64_t>(resident_bytes() - pool.reserved), 0);
  // The margin is for validation, the run's pictures, decoders and the files that are being written.
  const int64_t margin = step / 10 + (int64_t{64} << 20);
  return std::max<int64_t>(static_cast<int64_t>(pool.limit) - step - beside - run.under_way * run.image_bytes - margin,
                           0);
}

}  // namespace

CacheBudget::CacheBudget(const Run& run, const World& world)
    : is_limited_(current_device().type() == "CPU" && has_memory_limit("CPU")) {
  const std::vector<int> ranks = ranks_sharing_memory(world);
  sharers_ = static_cast<int>(ranks.size());
  if (world.rank() == ranks[0]) {
    const LocalSocket lock = lock_claims();
    bytes_ = parse_cache(run.cache, automatic_bytes(world.local_size())) / world.local_size();
    claim_ = claim_memory(host_memory_resource(), std::min(bytes_, 4 * run.images * run.image_bytes) * sharers_);
  }
  bytes_ = world.gather(bytes_)[ranks[0]];
  if (run.mixes_images) recent_bytes_ = std::min(run.images, kPartnerWindow + run.under_way) * run.image_bytes;
  if (!is_limited_) return;
  const int64_t spare = spare_bytes(run);
  if (recent_bytes_ > spare) recent_bytes_ = 0;
  is_cut_by_limit_ = spare < bytes_;
  bytes_ = std::min(bytes_, spare);
}

void CacheBudget::use(const TrainingData& train, const EvaluationData& val) {
  const int64_t bytes = held_by(train) + val.cache_bytes();
  if (claim_) claim_ = claim_memory(host_memory_resource(), bytes * sharers_);
  if (!is_limited_) return;
  if (is_cut_by_limit_ && !train.cached()) {
    log(LogLevel::kInfo,
        fmt::format("the training images are not cached, since the memory limit leaves only {} for them",
                    format_bytes(bytes_)));
  }
  charge_.emplace(bytes);
  current_device().allocator().enforce_limit();
}

}  // namespace berth::detect

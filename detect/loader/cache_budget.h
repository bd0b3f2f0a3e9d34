// How much host memory a training run's images may take, on a machine that other jobs use too.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>

#include "berth/detect/batches.h"
#include "berth/train/world.h"
#include "host/cgroup.h"
#include "host/local_socket.h"
#include "host/memory_charge.h"

namespace berth::detect {

// Mosaic and mixup take their other images from this many that came just before in the epoch.
inline constexpr int64_t kPartnerWindow = 128;

// What jobs claim host memory under. Jobs in cgroups with different limits do not compete for it.
inline std::string host_memory_resource() { return "host-" + std::to_string(host_memory_budget().capacity); }

// The part of `machine_memory` that the cache of a job on `job_cards` of the machine's cards takes at most.
constexpr int64_t cache_share(size_t machine_memory, int job_cards, size_t machine_cards) {
  return static_cast<int64_t>(machine_memory / 2 / std::max<size_t>(machine_cards, job_cards) * job_cards);
}

class CacheBudget {
 public:
  struct Run {
    std::string cache;         // The user's option.
    int64_t images = 0;        // Of both splits.
    int64_t image_bytes = 0;   // Of a sample. A cached image takes at most four times that.
    int64_t under_way = 0;     // The samples in this rank's batches that are being loaded.
    bool mixes_images = true;  // As mosaics do.
    // The peak of a training step's pool. It is called only under a memory limit on the CPU.
    std::function<size_t()> step_bytes;
  };

  // Collective. Claims the memory, so that a job which starts at the same time does not count on it too.
  CacheBudget(const Run& run, const World& world);

  // For this rank's part of the training split.
  int64_t bytes() const { return bytes_; }
  // Whether there is room for the recent images, if that split is not cached.
  bool keeps_recent() const { return recent_bytes_ > 0; }
  int64_t bytes_after(const TrainingData& train) const { return bytes_ - held_by(train); }

  // Lowers the claim to what these will take. Under a memory limit on the CPU, that counts against the limit.
  void use(const TrainingData& train, const EvaluationData& val);
  // The caches are full, so other jobs now see their memory as used.
  void drop_claim() { claim_.reset(); }

 private:
  int64_t held_by(const TrainingData& train) const { return train.cached() ? train.cache_bytes() : recent_bytes_; }

  int64_t bytes_ = 0;
  int64_t recent_bytes_ = 0;
  int sharers_ = 1;
  bool is_limited_;
  bool is_cut_by_limit_ = false;
  std::optional<LocalSocket> claim_;  // The first rank of a machine holds it for all.
  std::optional<MemoryCharge> charge_;
};

}  // namespace berth::detect

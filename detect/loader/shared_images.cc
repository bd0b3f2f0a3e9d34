#include "detect/loader/shared_images.h"

#include <fmt/core.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <utility>

namespace berth::detect {
namespace {

// Null if that fails.
std::shared_ptr<uint8_t> attach(int segment) {
  void* memory = segment >= 0 ? shmat(segment, nullptr, 0) : nullptr;
  if (memory == nullptr || reinterpret_cast<intptr_t>(memory) == -1) return nullptr;
  return {static_cast<uint8_t*>(memory), shmdt};
}

}  // namespace

std::vector<int> ranks_sharing_memory(const World& world, const std::string& key) {
  if (world.size() == 1) return {0};
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat segments {};
  const bool is_known = stat("/proc/self/ns/ipc", &segments) == 0 && !boot.empty();
  const std::string own = is_known ? fmt::format("{} {} {} {}", boot, segments.st_ino, geteuid(), key)
                                   : fmt::format("rank {} alone", world.rank());
  const std::vector<std::string> all = world.gather_bytes(own);
  std::vector<int> ranks;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (all[rank] == own) ranks.push_back(rank);
  }
  return ranks;
}

std::unique_ptr<SharedImages> SharedImages::create(std::span<const ImageSize> sizes, int64_t budget,
                                                   const World& world) {
  auto images = std::make_unique<SharedImages>();
  images->sizes_.assign(sizes.begin(), sizes.end());
  int64_t end = std::ssize(sizes);
  for (const ImageSize size : sizes) images->offsets_.push_back(std::exchange(end, end + size.pixels() * 3));

  const std::vector<int> ranks = ranks_sharing_memory(world, fmt::format("{} {}", sizes.size(), end));
  images->sharers_ = static_cast<int>(ranks.size());
  const std::vector<int64_t> budgets = world.gather(budget);
  const int64_t share = (end - std::ssize(sizes)) / images->sharers_;
  const bool fits = std::ranges::all_of(ranks, [&](int rank) { return share <= budgets[rank]; });

  int segment = -1;
  if (fits && world.rank() == ranks[0]) {
    segment = shmget(IPC_PRIVATE, end, SHM_NORESERVE | 0600);
    images->memory_ = attach(segment);
    // Linux still lets the other ranks attach it.
    if (segment >= 0) shmctl(segment, IPC_RMID, nullptr);
  }
  segment = world.gather(images->memory_ != nullptr ? segment : -1)[ranks[0]];
  if (world.rank() != ranks[0]) images->memory_ = attach(segment);
  const std::vector<int> attached = world.gather(int{images->memory_ != nullptr});
  if (std::ranges::any_of(ranks, [&](int rank) { return attached[rank] == 0; })) return nullptr;
  return images;
}

std::optional<ImageView> SharedImages::find(int64_t index) const {
  if (state(index).load(std::memory_order_acquire) != kReady) return std::nullopt;
  return ImageView{memory_.get() + offsets_[index], sizes_[index]};
}

void SharedImages::store(int64_t index, const Image& image) {
  uint8_t expected = kEmpty;
  if (image.size() != sizes_[index] || !state(index).compare_exchange_strong(expected, kWriting)) return;
  std::ranges::copy(image.bytes(), memory_.get() + offsets_[index]);
  state(index).store(kReady, std::memory_order_release);
}

}  // namespace berth::detect

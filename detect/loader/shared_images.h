// One copy of a split's decoded images, for all the ranks of a machine.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>

#include "berth/detect/image.h"
#include "berth/train/world.h"

namespace berth::detect {

// Collective. The ranks, this one included, that can share memory with this one and that gave the same `key`.
std::vector<int> ranks_sharing_memory(const World& world, const std::string& key = {});

// System V shared memory, which needs no room in /dev/shm, and which the kernel frees when the last rank ends in any
// way. Pages are taken as images are stored. Thread-safe, and no rank ever waits for another.
class SharedImages {
 public:
  // Collective. Each rank offers `budget` bytes. Returns null, on all of a machine's ranks alike, if the images do not
  // fit in the smallest offer times the number of those ranks, or if the system refuses the memory.
  static std::unique_ptr<SharedImages> create(std::span<const ImageSize> sizes, int64_t budget, const World& world);

  int sharers() const { return sharers_; }
  std::optional<ImageView> find(int64_t index) const;
  // Does nothing if another thread or rank has begun to store this image.
  void store(int64_t index, const Image& image);

 private:
  enum State : uint8_t { kEmpty, kWriting, kReady };

  std::atomic_ref<uint8_t> state(int64_t index) const { return std::atomic_ref(memory_.get()[index]); }

  std::shared_ptr<uint8_t> memory_;  // A State for each image, and then their pixels.
  std::vector<ImageSize> sizes_;
  std::vector<int64_t> offsets_;
  int sharers_ = 1;
};

}  // namespace berth::detect

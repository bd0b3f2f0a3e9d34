#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace berth {

// Counter-based random numbers (Philox). The sequence depends on the three keys alone, such as a run's seed, an epoch
// and a sample, and so not on threads or on what was drawn elsewhere.
class Random {
 public:
  explicit Random(uint64_t seed, uint32_t stream = 0, uint64_t substream = 0);

  uint32_t bits();
  float uniform(float low = 0, float high = 1);  // In [low, high).
  int64_t below(int64_t bound);                  // In [0, bound), for a positive bound.
  bool chance(float probability) { return uniform() < probability; }

 private:
  std::array<uint32_t, 2> key_;
  std::array<uint32_t, 4> counter_;
  std::array<uint32_t, 4> block_{};
  size_t used_ = 4;
};

}  // namespace berth

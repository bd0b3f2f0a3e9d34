// What all pipelines over one source share, and how they count their epochs.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <typeinfo>

namespace berth {

// Where a chain's random numbers come from.
enum class Seeding : uint8_t {
  kNone,     // It draws none, or its epoch is fixed.
  kDefault,  // No stage was given a seed.
  kGiven,
};

// Thread-safe.
class PipelineSource {
 public:
  // Both functions may be empty.
  PipelineSource(const std::type_info& kind, int64_t count, std::function<std::string(int64_t)> name,
                 std::function<uint64_t(int64_t)> hash);
  // Leaves its counts of epochs to the next source like it.
  ~PipelineSource();
  PipelineSource(const PipelineSource&) = delete;
  PipelineSource& operator=(const PipelineSource&) = delete;

  int64_t count() const { return count_; }
  std::string name(int64_t sample) const;
  // Of up to `most` evenly spaced items. Zero without a hash function.
  uint64_t fingerprint(int64_t most = INT64_MAX) const;
  // The number of the chain's next epoch.
  uint32_t begin_epoch(const std::string& chain, Seeding seeding);

  // This thread's later sources go on from no earlier one.
  static void forget_destroyed();

 private:
  struct Destroyed;
  struct Epochs {
    uint32_t next = 0;
    uint32_t earlier_sources = 0;
    std::optional<uint64_t> key;  // Among the destroyed sources, if the chain draws random numbers.
  };

  static std::shared_ptr<Destroyed>& this_threads();

  const std::type_info& kind_;
  int64_t count_;
  std::function<std::string(int64_t)> name_;
  std::function<uint64_t(int64_t)> hash_;
  std::shared_ptr<Destroyed> destroyed_ = this_threads();
  std::mutex mutex_;
  std::map<std::string, Epochs> chains_;
};

}  // namespace berth

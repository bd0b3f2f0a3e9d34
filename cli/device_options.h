#pragma once

#include <cstring>

#include "berth/placement/device.h"
#include "berth/placement/placement_log.h"
#include "cli/ranks.h"

namespace berth::cli {

// The options of every command that computes.
class DeviceOptions {
 public:
  void declare(Options& options);
  // Applies them, and says on standard error which device that gave and why.
  Device open();

  // For a command that can run on several ranks, in place of those two. A list of devices starts the ranks. Otherwise
  // `work` runs here, with this rank's device current.
  void declare_for_ranks(Options& options);
  Report run_on_ranks(const std::function<Report(const World&)>& work);

  bool names_a_gpu() const { return device_ != "auto" && strcasestr(device_.c_str(), "cpu") == nullptr; }
  std::optional<size_t> memory_limit() const {
    return memory_limit_ ? std::optional(memory_limit_->count) : std::nullopt;
  }

 private:
  void configure_any() const;
  void configure_for(const Device& device) const;
  void open_placement_log();

  std::string device_ = "auto";
  bool wait_ = false;
  double rank_timeout_ = WorldOptions().timeout_seconds;
  std::optional<int> threads_;
  std::optional<double> memory_fraction_;
  std::optional<Bytes> memory_limit_;
  std::optional<bool> allow_growth_;
  std::optional<bool> deterministic_;
  std::optional<bool> tune_;
  std::optional<bool> allow_soft_placement_;
  std::optional<bool> log_device_placement_;
  std::optional<std::string> placement_log_file_;
  std::optional<PlacementLog> placement_log_;
};

// Says on standard error what is computed in, and why if `amp` made no difference.
void announce_precision(bool amp, DType dtype);

}  // namespace berth::cli

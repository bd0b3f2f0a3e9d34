// Where each op ran and why, and what was copied. Config::log_device_placement gives the same in TensorFlow's format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "berth/placement/device.h"

namespace berth {

struct CopyCount {
  std::string from;  // A device's name, or "host" for the program's own memory.
  std::string to;
  uint64_t copies = 0;
  uint64_t bytes = 0;

  bool operator==(const CopyCount&) const = default;
};

// Every copy that any thread has made so far, whether or not a log was on, sorted by `from` and `to`.
std::vector<CopyCount> copy_counts();
void reset_copy_counts();

enum class PlacementReason {
  kScope,
  kSoftPlacement,  // The CPU stands in for the scope's device.
  kInput,          // No scope, so the first input's device.
  kDefault,        // No scope and no input.
  kFixed,          // The op has no choice, as an in-place write, a copy or the optimizer's update.
  kForward,        // A gradient runs where its op ran.
};

struct PlacementRecord {
  std::string name;  // The user's name for the op, or else its type. "gradients/MatMul_grad" for a gradient.
  std::string type;  // "MatMul", "MatMulGrad"
  std::string op;    // "matmul"
  bool gradient = false;
  std::string layer;
  Device device;
  PlacementReason reason = PlacementReason::kScope;
  std::vector<std::string> libraries;  // Of its kernels, each once: "Eigen", "cuBLASLt", "cuDNN" or "Berth CUDA".
  std::vector<CopyCount> copies;       // Inputs that were brought from another device are among them.

  uint64_t bytes_copied() const;
};

// Follows the ops of all threads while it lives. Any number may live at once.
class PlacementLog {
 public:
  using Callback = std::function<void(const PlacementRecord&)>;

  // Calls back after every op, on the op's thread and one call at a time. Ops that the callback runs are not reported,
  // and it may not begin or end a log. What it throws becomes a warning.
  explicit PlacementLog(Callback callback);
  // Writes each distinct record once, as JSON Lines. Throws FileError if the file exists or cannot be made.
  explicit PlacementLog(const std::filesystem::path& new_file);
  ~PlacementLog();
  PlacementLog(const PlacementLog&) = delete;
  PlacementLog& operator=(const PlacementLog&) = delete;

 private:
  Callback callback_;
};

}  // namespace berth

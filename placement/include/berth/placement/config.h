#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace berth {

// A fraction and a limit apply to each device and cover the whole process: what the context and libraries take is
// subtracted before the allocator gets the rest. If both are given, the smaller holds.
struct GpuOptions {
  std::optional<double> per_process_gpu_memory_fraction;  // Of the total memory, in (0, 1].
  // On by default. Off maps the whole limit at first use. BERTH_ALLOW_GROWTH, or else TF_FORCE_GPU_ALLOW_GROWTH,
  // overrides it.
  std::optional<bool> allow_growth;
  std::optional<size_t> memory_limit;  // In bytes.
  // On by default. Off admits kernels whose sums differ in order, and so in their last bits, from run to run.
  std::optional<bool> deterministic;
  // Whether a training step times the libraries' kernels for each new shape, and caches the winners on disk. By default
  // it does so only in a long run (see RunLength), on a card that no other process uses.
  std::optional<bool> tune;
  // Off by default. On lets float32 products and convolutions use the tensor cores, from Ampere on. Those keep 10 bits
  // of each operand's mantissa, and add in float32.
  std::optional<bool> allow_tf32;
};

// The same for the memory of tensors and scratch on the CPU. Turning growth off needs a fraction or a limit.
struct CpuOptions {
  std::optional<double> memory_fraction;
  std::optional<bool> allow_growth;
  std::optional<size_t> memory_limit;
};

// A field that is left out keeps its value.
struct Config {
  // Off by default. Lets the CPU stand in for an absent or unusable device, with one warning for each.
  std::optional<bool> allow_soft_placement;
  // Off by default. Writes the device mapping, then each distinct op and its device, to standard error.
  std::optional<bool> log_device_placement;
  GpuOptions gpu_options;  // For every device that is not a CPU.
  CpuOptions cpu_options;
};

// Applies all of `config`, or throws InvalidArgument and applies none. Memory options are fixed once a device that they
// cover has been used: after that only the same values are accepted. Thread-safe, and opens no device.
void configure(const Config& config);

// Replaces both the memory fraction and the limit of the devices of `type`, "CPU" or "GPU", even of those in use. They
// give cached pages back to get under a lower limit. Throws InvalidArgument, and changes nothing, if a device already
// holds more than that in live tensors, or is in use as several logical devices.
void change_memory_limit(std::string_view type, std::optional<double> fraction, std::optional<size_t> limit);

// Whether the devices of `type`, "CPU" or "GPU", were given a memory fraction or limit.
bool has_memory_limit(std::string_view type);

// Tuning takes seconds and gains about 2%, which repays it after about so many steps.
inline constexpr int64_t kStepsThatRepayTuning = 20'000;

// While one lives, this thread's training steps belong to a run of so many steps, counting those before a resumption.
// Berth's trainers state it themselves. A run that states no length counts as short.
class RunLength {
 public:
  explicit RunLength(int64_t steps);
  ~RunLength();
  RunLength(const RunLength&) = delete;
  RunLength& operator=(const RunLength&) = delete;

 private:
  bool was_long_;
};

}  // namespace berth

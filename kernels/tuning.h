// What steers a back end that has several kernels for one call. Programs set the switches through configure().
#pragma once

#include <optional>

namespace berth::kernels {

void set_deterministic(bool on);
bool is_deterministic();

// Whether a GPU's libraries may round the float32 operands of products and convolutions to TF32.
void set_allow_tf32(bool on);
bool allows_tf32();

// With no value, only long runs are tuned.
void set_tuning(std::optional<bool> on);
// Whether the program has turned tuning on itself.
bool is_tuning_demanded();
// Says whether this thread's run is long enough to repay tuning, and returns what was said before.
bool exchange_long_run(bool is_long);
// Whether this thread is in a TrainingScope, and tuning is demanded or repays its time.
bool may_tune();

// While one lives, this thread's kernels are part of a training step. They will run many times, so it pays to time
// their alternatives.
class TrainingScope {
 public:
  explicit TrainingScope(bool trains = true);
  ~TrainingScope();
  TrainingScope(const TrainingScope&) = delete;
  TrainingScope& operator=(const TrainingScope&) = delete;

 private:
  bool was_training_;
};

}  // namespace berth::kernels

#include "kernels/tuning.h"

#include <atomic>
#include <utility>

namespace berth::kernels {
namespace {

enum class Tuning { kInLongRuns, kAlways, kNever };

std::atomic<bool> deterministic = true;
std::atomic<bool> tf32 = false;
std::atomic<Tuning> tuning = Tuning::kInLongRuns;
thread_local bool long_run = false;
thread_local bool training = false;

}  // namespace

void set_deterministic(bool on) { deterministic = on; }
bool is_deterministic() { return deterministic; }

void set_allow_tf32(bool on) { tf32 = on; }
bool allows_tf32() { return tf32; }

void set_tuning(std::optional<bool> on) { tuning = !on ? Tuning::kInLongRuns : *on ? Tuning::kAlways : Tuning::kNever; }
bool is_tuning_demanded() { return tuning == Tuning::kAlways; }
bool exchange_long_run(bool is_long) { return std::exchange(long_run, is_long); }
bool may_tune() { return training && (is_tuning_demanded() || (long_run && tuning == Tuning::kInLongRuns)); }

TrainingScope::TrainingScope(bool trains) : was_training_(std::exchange(training, trains)) {}
TrainingScope::~TrainingScope() { training = was_training_; }

}  // namespace berth::kernels

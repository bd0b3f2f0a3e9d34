// The enums and plain structs that both the public API and the kernels use.
#pragma once

#include <cstdint>

namespace berth {

// What a fused op applies to its result.
enum class Activation : uint8_t { kNone, kRelu, kRelu6, kSilu };

// Flat buffers have rows of this many values, and no two tensors share a row.
inline constexpr int kFlatRow = 64;
inline constexpr int kMaxParameterGroups = 4;

// What the backup of a running statistic holds until a forward pass moves that statistic: the lowest float.
inline constexpr float kNoBackup = -0x1.fffffep127F;

// kMuon is AdamW for the parameters that it does not orthogonalise. kCustom runs a function of the user's.
enum class UpdateRule : uint8_t { kSgd, kNesterov, kAdamW, kAdam, kRmsProp, kMuon, kCustom };

constexpr bool is_adam(UpdateRule rule) {
  return rule == UpdateRule::kAdamW || rule == UpdateRule::kAdam || rule == UpdateRule::kMuon;
}

struct GroupSettings {
  float lr = 0;
  float momentum = 0;  // Adam's beta1.
  float weight_decay = 0;
};

struct UpdateSettings {
  GroupSettings groups[kMaxParameterGroups];
  float beta1 = 0;  // Of kMuon's AdamW, as the groups' momentum is then Muon's.
  float beta2 = 0;  // RMSprop's alpha.
  float epsilon = 0;
  float max_gradient_norm = 0;  // Zero clips nothing.
  float ema_decay = 0;
  float ema_ramp = 0;  // The decay after n steps is ema_decay * (1 - exp(-n / ema_ramp)). Zero means no ramp.
  bool adapt_loss_scale = false;
};

// What one step leaves to the next. Zeros and a loss scale start a run.
struct UpdateState {
  float loss_scale = 1;
  float gradient_norm = 0;  // Of the last step, before clipping.
  int32_t steps = 0;
  int32_t skipped_steps = 0;  // Those whose gradient was not finite.
  int32_t steps_at_this_scale = 0;
  int32_t skipped_in_a_row = 0;
};

namespace kernels {

// Each leaves the same bits on every rank.
enum class Collective : uint8_t { kSum, kMean, kCopyFromFirst };

}  // namespace kernels
}  // namespace berth

// What an optimizer step decides on the device, before it changes anything.
#pragma once

#include "berth/kernels/options.h"
#include "kernels/shared/kernel.h"

namespace berth::kernels {

// What the other kernels of a step read.
struct StepPlan {
  UpdateSettings settings;
  bool apply = false;
  bool is_first = false;  // No step has been applied before.
  float gradient_factor = 0;
  float ema_weight = 0;
};

// What a step does with one parameter. Adam corrects its bias by the steps that this parameter has taken.
struct ParameterPlan {
  bool moves = false;
  bool is_orthogonalized = false;
  float steps = 0;  // With this one.
  float first_correction[kMaxParameterGroups] = {};
  float second_correction = 0;
  float lr_factor = 1;
  float weight_decay = -1;  // In place of its group's, unless negative.
};

}  // namespace berth::kernels

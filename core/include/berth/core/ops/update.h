// The optimizers' step, over flat buffers. It runs where the buffers are, and never waits for the device.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "berth/core/tensor.h"
#include "berth/kernels/options.h"

namespace berth {

class MuonPlan;

// What the function of UpdateRule::kCustom works on. It writes the new values and state over these copies, and the step
// keeps them for the parameters that move.
struct CustomUpdate {
  Tensor values;
  Tensor gradients;  // Unscaled and clipped.
  std::vector<Tensor> state;
  Tensor scalars;  // Float32 [parameters, 4]: the rate, the momentum, the weight decay and the number of this step.
};

// The buffers are contiguous float32 [rows, kFlatRow], with the same rows. The groups of parameters lie one after the
// other.
struct FlatParameters {
  Tensor values;
  Tensor gradients;
  Tensor first_moments;                                   // For all rules but kCustom.
  Tensor second_moments;                                  // For Adam, RMSprop and Muon only.
  Tensor average;                                         // Optional.
  std::array<int64_t, kMaxParameterGroups> group_ends{};  // In rows.

  Tensor owners;         // Int32 [rows]: the number of the parameter that each row belongs to.
  Tensor reached;        // Float32 [parameters]: zero for those that have no gradient, and so stay as they are.
  Tensor steps;          // Int32 [parameters]: how often each has moved.
  Tensor lr_factors;     // Optional. Float32 [parameters]: what each multiplies its group's rate by.
  Tensor weight_decays;  // Optional. Float32 [parameters]: what each takes in place of its group's.
  // Optional. The matrices that it lists step along their orthogonalised momenta: with kMuon in place of the rule's own
  // step, and otherwise before it.
  std::shared_ptr<const MuonPlan> muon;
  // More flat buffers: the mean gradients of centered RMSprop, or the state of kCustom.
  std::vector<Tensor> more_state;
};

// Running statistics, likewise. Forward passes move the values, and leave the old ones in `backups`: see batch_norm().
struct FlatStatistics {
  Tensor values;
  Tensor backups;
  Tensor average;  // Optional.
};

// An UpdateState in the current device's memory. Its first element is the loss scale.
Tensor make_update_state(const UpdateState& state = {});
// Waits for the device.
UpdateState read_update_state(const Tensor& state);

// Settings in the current device's memory, so that only one small kernel's arguments change with them.
Tensor make_update_settings(const UpdateSettings& settings = {});
// Does not wait for the device.
void write_update_settings(const Tensor& memory, const UpdateSettings& settings);

// Unscales and clips the gradients, updates the parameters and the averages, and empties the statistics' backups. If a
// gradient is not finite, it only restores the statistics. Takes all its memory before it changes a parameter.
void apply_update(UpdateRule rule, const Tensor& settings, const FlatParameters& parameters,
                  const FlatStatistics& statistics, const Tensor& state,
                  const std::function<void(const CustomUpdate&)>& custom = {});

// Returns the statistics to their backups, and empties those. Takes no memory.
void restore_statistics(const FlatStatistics& statistics);

}  // namespace berth

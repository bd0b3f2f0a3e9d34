#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <optional>
#include <vector>

#include "berth/core/ops/update.h"
#include "berth/train/module.h"

namespace berth {
class DataParallel;
}

namespace berth::optim {

// What happens around any optimizer's update, in the same pass over the parameters.
struct StepOptions {
  double max_gradient_norm = 0;  // Over all gradients together. Zero clips nothing.
  // Keeps an exponential moving average of the parameters and statistics, unless zero. With a ramp, the decay after n
  // steps is ema_decay * (1 - exp(-n / ema_ramp)).
  double ema_decay = 0;
  double ema_ramp = 0;
  // For float16, whose small gradients would vanish: call loss.backward(optimizer.loss_scale()).
  bool loss_scaling = false;
};

// Settings for a part of the model. Its rate is a multiple of the optimizer's, so one schedule serves all groups.
struct ParameterGroup {
  // The parameters at or under these paths, such as "backbone" or "head.weight". "" is the whole model. A parameter
  // that several groups cover belongs to the one with the longest path.
  std::vector<std::string> paths;
  double lr_factor = 1;
  std::optional<double> weight_decay;    // By default the optimizer's.
  bool decays_biases_and_norms = false;  // As PyTorch's optimizers do.
};

// In all optimizers, weight decay applies to Role::kWeight, and not to biases or norm scales unless a group says so.
struct SgdOptions {
  double lr = 0.01;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
  StepOptions step;
  std::vector<ParameterGroup> groups;
};

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
  StepOptions step;
  // False gives Adam, which adds the decay to the gradient.
  bool decoupled_weight_decay = true;
  std::vector<ParameterGroup> groups;
};

struct RmsPropOptions {
  double lr = 0.01;
  double alpha = 0.99;  // The decay of the mean square.
  double epsilon = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;  // Divides by the gradient's deviation, and not by its root mean square.
  StepOptions step;
  std::vector<ParameterGroup> groups;
};

struct MuonOptions {
  // What the orthogonalised step of a matrix is multiplied by, under PyTorch's names.
  enum class Scale : bool {
    kOriginal,       // sqrt(max(1, rows / columns))
    kMatchRmsAdamW,  // 0.2 sqrt(max(rows, columns)), with which AdamW's rate suits both.
  };

  double lr = 1e-3;
  double momentum = 0.95;
  double weight_decay = 0.1;
  Scale scale = Scale::kMatchRmsAdamW;
  // The paths of matrices that take AdamW's step all the same, as embeddings and the output layer should.
  std::vector<std::string> adamw;
  double beta1 = 0.9;  // These three are AdamW's.
  double beta2 = 0.999;
  double epsilon = 1e-8;
  StepOptions step;
  std::vector<ParameterGroup> groups;
};

struct MuSgdOptions {
  double lr = 0.01;
  double momentum = 0.937;
  double weight_decay = 0;  // On Role::kWeight, in the SGD step.
  double muon_scale = 0.2;  // The orthogonalised step is this part of the rate.
  StepOptions step;
  std::vector<ParameterGroup> groups;
};

// For an optimizer with an update function of your own.
struct CustomOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  std::vector<std::string> state;  // Names the tensors that it keeps for each parameter. They start as zeros.
  StepOptions step;
  std::vector<ParameterGroup> groups;
};

// One parameter in one step. The update function assigns `value` and `state` their new values, or writes them in place.
// They are copies, which are dropped if the step is skipped or the parameter has no gradient.
struct ParameterUpdate {
  const Parameter& parameter;
  Tensor value;
  Tensor gradient;            // Unscaled and clipped.
  std::vector<Tensor> state;  // In the order of CustomOptions::state, each with the value's shape.
  // Float32 scalars on the device, so that a captured step repeats while they change. Do not write them.
  Tensor lr;
  Tensor momentum;
  Tensor weight_decay;  // The function has to apply it.
  Tensor step;          // Counts this parameter's steps, from 1.
};

// Moves the parameters that require a gradient, and all statistics, into flat buffers of its own on their one device,
// and updates them there. Only the latest optimizer that was given a parameter can step it. A parameter whose gradient
// nothing has written since zero_grad() stays as it is, and so does its momentum.
class Optimizer {
 public:
  // An optimizer of your own, to use as it is or to derive from. step() calls `update` for each parameter, without
  // autograd, and does all else as for the built-in ones. Copies of the optimizer share `update`, so it must not refer
  // to the optimizer. If it throws, no parameter or state has changed, but the step is counted.
  Optimizer(const std::vector<Parameter>& parameters, const CustomOptions& options,
            std::function<void(ParameterUpdate&)> update);

  void zero_grad() const;
  // Ends a batch without an update. Only DataParallel needs to be told.
  void accumulate() const;
  // Forgets all passes since the last step, as after one that failed: their gradients, and their effect on the running
  // statistics.
  void discard() const;
  // Never waits for the device. If a gradient is not finite, the parameters stay, the running statistics return to
  // their values after the last step, and state() counts the step as skipped.
  void step() const;

  void set_lr(double lr);
  void set_lr(Role role, double lr);
  double lr(Role role = Role::kWeight) const;
  // Changes the factor of one of the options' groups. Checkpoints keep it.
  void set_lr_factor(size_t group, double factor) const;
  void set_momentum(double momentum);  // Adam's beta1.
  double momentum() const { return settings_.groups[0].momentum; }

  // A scalar on the device: 1, unless loss scaling is on. Then step() throws if this has never been called.
  Tensor loss_scale() const;
  // Waits for the device.
  UpdateState state() const { return read_update_state(state_); }
  // Exchanges the model's values with their moving averages: once to evaluate or save those, and again to go on. The
  // averages start from the values that the model has before the first step.
  void swap_average() const;
  // While they are, step() and saving a checkpoint throw.
  bool averages_are_swapped_in() const { return usage_->is_swapped; }
  // Views of all that it keeps on the device, in the layout of files: "counters", and for each parameter
  // "gradient/NAME", "reached/NAME", "first_moment/NAME", "second_moment/NAME", "state/KIND/NAME", "steps/NAME",
  // "lr_factor/NAME" and "average/NAME", where they exist. Throws InvalidArgument if two parameters share a name.
  StateDict state_dict() const;
  // To be called after copying a saved state into those views, so that the copy does not count as new gradients.
  void finish_loading() const;

  // Null unless several ranks train with it.
  DataParallel* parallel() const { return parallel_; }

 protected:
  Optimizer(const std::vector<Parameter>& parameters, UpdateRule rule, const GroupSettings& group,
            UpdateSettings settings, const StepOptions& step, const std::vector<ParameterGroup>& groups);
  // `scale` gives the factor of a weight's orthogonalised step, or nothing for one that takes no such step.
  void add_muon(const std::function<std::optional<double>(const Parameter&)>& scale);
  void add_state(const std::vector<std::string>& names);

 private:
  friend class berth::DataParallel;

  struct Entry {
    Parameter parameter;
    int64_t first_row = -1;  // Negative if it is not in a flat buffer.
    int64_t number = -1;     // Among the trained parameters.
  };

  // What step() checks of the caller's use. Copies of an optimizer share it, as they share the tensors.
  struct Usage {
    bool gave_loss_scale = false;
    bool is_swapped = false;
  };

  void move_into_flat_buffers(const Entry& entry);
  void set_groups(const std::vector<ParameterGroup>& groups, float weight_decay);
  void run_custom(const CustomUpdate& flat) const;
  // Copy the mirrored tensors to their places in the flat buffers, and back.
  void read_mirrored() const;
  void write_mirrored() const;
  void require_own_parameters() const;
  // The host's note of the parameters whose gradients were written, which mark_reached() passes on to the device.
  std::vector<bool>& written_gradients() const;
  void mark_reached() const;

  UpdateRule rule_;
  std::shared_ptr<Usage> usage_ = std::make_shared<Usage>();
  UpdateSettings settings_;
  Tensor settings_on_device_;
  std::vector<Entry> entries_;
  Tensor gradient_memory_;  // The gradients, and then the flags `reached`, so that one kernel clears both.
  FlatParameters parameters_;
  FlatStatistics statistics_;
  Tensor state_;
  // The tensors that stay in their own memory because other code has its address, each with its place in a flat buffer.
  std::vector<std::pair<Tensor, Tensor>> mirrored_;
  std::vector<std::vector<int64_t>> group_members_;  // The numbers of each ParameterGroup's parameters.
  std::vector<std::string> state_names_;             // Of parameters_.more_state.
  std::shared_ptr<const std::function<void(ParameterUpdate&)>> custom_;
  DataParallel* parallel_ = nullptr;
};

// These add only a constructor, so an Optimizer variable can hold any of them.
class Sgd : public Optimizer {
 public:
  Sgd(const std::vector<Parameter>& parameters, const SgdOptions& options);
};

class AdamW : public Optimizer {
 public:
  AdamW(const std::vector<Parameter>& parameters, const AdamWOptions& options);
};

class RmsProp : public Optimizer {
 public:
  RmsProp(const std::vector<Parameter>& parameters, const RmsPropOptions& options);
};

// Each weight with two or more axes, seen as a matrix with a row for each index of its first, steps along its Nesterov
// momentum, orthogonalised by five Newton-Schulz iterations (Jordan et al., 2024). All other parameters take AdamW's
// step, so that one optimizer serves a whole model. state_dict() has Muon's momenta as the second moments.
class Muon : public Optimizer {
 public:
  Muon(const std::vector<Parameter>& parameters, const MuonOptions& options);
};

// Ultralytics' mix of Muon and SGD. Each weight with two or four axes first steps along its momentum, orthogonalised by
// five Newton-Schulz iterations, in bfloat16 where that is the device's fast dtype. Then all parameters take a step of
// Nesterov SGD. state_dict() has Muon's momenta as the second moments.
class MuSgd : public Optimizer {
 public:
  MuSgd(const std::vector<Parameter>& parameters, const MuSgdOptions& options);
};

}  // namespace berth::optim

// Schedules, as functions of progress from 0 to 1, beyond which they stay level:
//
//   optimizer.set_lr(optim::cosine(0.01, 0.0001, double(step) / steps));
namespace berth::optim {

inline double linear(double start, double end, double progress) {
  return std::lerp(start, end, std::clamp(progress, 0.0, 1.0));
}

inline double cosine(double start, double end, double progress) {
  return linear(start, end, (1 - std::cos(linear(0, std::numbers::pi, progress))) / 2);
}

// A factor for any other schedule, which rises from `start` to 1 over the first `part` of the run.
inline double warm_up(double part, double progress, double start = 0) {
  return part > 0 ? linear(start, 1, progress / part) : 1;
}

// `start`, multiplied by `gamma` at each of the milestones: step_decay(0.1, 0.1, {30.0 / 90, 60.0 / 90}, progress).
double step_decay(double start, double gamma, const std::vector<double>& milestones, double progress);

struct OneCycleOptions {
  double rise = 0.3;              // The part of the run before the peak.
  double div_factor = 25;         // It starts at the peak divided by this,
  double final_div_factor = 1e4;  // and ends at the start divided by this.
  double base_momentum = 0.85;    // At the peak.
  double max_momentum = 0.95;     // At both ends.
};

// Smith's one-cycle policy: half a cosine up to `peak`, and another down. The momentum goes the other way.
double one_cycle(double peak, double progress, const OneCycleOptions& options = {});
double one_cycle_momentum(double progress, const OneCycleOptions& options = {});

struct PlateauOptions {
  double factor = 0.1;
  int patience = 10;        // So many epochs in a row may bring no gain. The next one lowers the rate.
  double threshold = 1e-4;  // A gain is more than this part of the best score.
  int cooldown = 0;         // Epochs after a reduction that do not count.
  double min_lr = 0;
};

// Lowers the rate when a score stops improving, as PyTorch's ReduceLROnPlateau does. For fit(), see
// reduce_lr_on_plateau().
class Plateau {
 public:
  Plateau() : Plateau(PlateauOptions()) {}
  explicit Plateau(const PlateauOptions& options, bool higher_is_better = false);

  // Takes an epoch's score, and says whether it is time to lower the rate.
  bool update(double score);
  // The same, and lowers the optimizer's rates if so.
  bool step(Optimizer& optimizer, double score);
  // What all the reductions so far make of a rate that a schedule gives.
  double reduced(double lr) const { return reduced(lr, reductions_); }

  // As text, for a checkpoint's metadata. load_state() throws InvalidArgument for any other text.
  std::string state() const;
  void load_state(std::string_view text);

 private:
  struct Schema;

  double reduced(double lr, int times) const;

  PlateauOptions options_;
  bool higher_is_better_;
  double best_ = INFINITY;  // Negated if higher is better.
  int bad_epochs_ = 0;
  int cooling_ = 0;
  int reductions_ = 0;
};

}  // namespace berth::optim

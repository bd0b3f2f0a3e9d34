#include "berth/train/fit.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "berth/core/ops/precision.h"
#include "berth/train/data_parallel.h"
#include "host/files.h"
#include "host/interruption.h"
#include "host/json_fields.h"
#include "host/progress.h"
#include "host/require_range.h"
#include "train/fit/data_record.h"
#include "train/fit/fit_report.h"
#include "train/fit/fit_step.h"

namespace berth {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStateKey = "fit";
constexpr const char* kDataKey = "fit_data";  // Earlier checkpoints lack it.

// What a checkpoint holds of fit(), beside the loop's state.
struct SavedFit {
  static void fields(auto& json, SavedFit& s) {
    json("epochs", s.epochs)("batches", s.batches)("accumulate", s.accumulate)("names", s.names)("stop", s.stop);
  }

  int epochs = 0;
  int64_t batches = 0;  // In an epoch.
  int accumulate = 0;
  std::vector<std::string> names;
  bool stop = false;
};

// Collective.
int64_t max_batches(const World& world, const LabelledBatches& data, std::string_view role) {
  const int64_t batches = std::ranges::max(world.gather(data.size()));
  if (batches == 0) throw InvalidArgument(fmt::format("fit: the {} data has no batches", role));
  return batches;
}

DType current_dtype() {
  const MixedPrecisionScope* scope = MixedPrecisionScope::innermost();
  return scope != nullptr ? scope->dtype().value_or(current_device().fast_dtype()) : DType::kFloat32;
}

Logs logs_in(const EpochRecord& epoch) {
  Logs logs(epoch.results.begin(), epoch.results.end());
  logs.erase(kRateColumn);
  return logs;
}

class FitTask final : public TrainingTask {
 public:
  FitTask(Module& model, const Forward& forward, optim::Optimizer& optimizer, const LabelledBatches& data,
          const FitOptions& options, const World& world)
      : options_(options),
        data_(data),
        world_(world),
        measures_("fit", forward, options.loss, options.metrics),
        state_{.model = model,
               .optimizer = optimizer,
               .rank = world.rank(),
               .batches = max_batches(world, data, "training"),
               .validate = [this] { return *validation_logs({}); },
               .schedule = options.schedule},
        step_(measures_, optimizer, world, state_.batches, options),
        loop_(*this, model, optimizer,
              {.loss_names = measures_.names(),
               .dtype = current_dtype(),
               .should_stop = [this] { return should_stop(); },
               .save_minutes = options.save_minutes}) {
    if (options.validation) max_batches(world, *options.validation, "validation");
    if (options.progress && world.rank() == 0) line_.emplace();
    loop_.start_at({.epoch = options.first_epoch, .step = options.first_epoch * state_.batches});
  }

  // Only rank 0 has the folder.
  std::vector<Logs> run(const RunFolder* folder) {
    const fs::path own = folder != nullptr ? RunFolder::checkpoint_in(folder->path()) : fs::path();
    const std::string checkpoint = world_.gather_bytes(is_file(own) ? own.string() : "")[0];
    if (!checkpoint.empty() && !options_.resume) {
      throw FileError(
          fmt::format("{}: holds a run already. Set .resume = true to go on with it, or give another folder",
                      options_.folder.string()));
    }
    if (!options_.folder.empty()) data_record_ = DataRecord::of(data_, options_.validation, world_);
    if (!checkpoint.empty()) loop_.restore(checkpoint);
    if (loop_.run(folder) != StopReason::kStopped) {
      notify(&Callback::on_end);
    } else if (line_ && folder != nullptr) {
      line_->print(fmt::format("Stopped, and saved in {}", folder->path().string()));
    }
    return state_.history;
  }

 private:
  int64_t batches_per_epoch() const override { return state_.batches; }

  int64_t batches_left(const RunPosition& at) const override {
    // A callback that stops the run lets the update under way finish.
    if (state_.stop) return at.batch == 0 ? 0 : step_.end_of_update(at.batch - 1) - at.batch;
    return std::max<int64_t>((options_.epochs - at.epoch) * state_.batches - at.batch, 0);
  }

  int64_t accumulation(const RunPosition& at) const override {
    return step_.end_of_update(at.batch) - step_.first_of_update(at.batch);
  }

  void on_start() override {
    state_.folder = loop_.folder();
    state_.epoch = loop_.state().position.epoch;
    state_.batch = loop_.state().position.batch;
    for (const EpochRecord& epoch : loop_.state().history) state_.history.push_back(state_.logs = logs_in(epoch));
    notify(&Callback::on_start);
  }

  void begin_batches(const RunPosition& at) override {
    state_.epoch = at.epoch;
    state_.batch = at.batch;
    begun_at_ = at;
    // A run that cannot be resumed counts its epochs in a chain of its own. So a second fit() gets new orders, and the
    // caller's loops over the data do not count.
    const bool numbers_epochs = options_.first_epoch > 0 || !state_.folder.empty();
    step_.open((numbers_epochs ? data_.epoch(at.epoch) : data_).skip(step_.first_of_update(at.batch)));
  }

  void end_batches() override { step_.close(); }

  Batch learn(const RunPosition& at, bool updates) override {
    // An update takes the rate of its first batch, and so of one batch with all its samples.
    const double part = static_cast<double>(step_.first_of_update(at.batch)) / static_cast<double>(state_.batches);
    if (state_.schedule) state_.optimizer.set_lr(state_.schedule((at.epoch + part) / options_.epochs));
    Batch batch = step_.learn(at.batch, updates);
    state_.batch = at.batch + 1;
    notify(&Callback::on_batch);
    return batch;
  }

  Tensor repeat(const RunPosition& at) override {
    if (at.batch >= data_.size()) return {};
    const auto [inputs, targets] = *data_.epoch(at.epoch).skip(at.batch).take(1).begin();
    const auto [loss, means] = measures_.of_batch(inputs, targets);
    loss.backward(state_.optimizer.loss_scale());
    return loss.detach();
  }

  bool validate() override {
    validated_ = validation_logs([this] { return should_stop(); });
    return validated_.has_value();
  }

  Results results(const EpochRecord& epoch) override {
    const double rate = state_.optimizer.lr();
    state_.logs = measures_.logs_of(epoch.progress.losses);
    state_.logs.merge(*validated_);
    notify(&Callback::on_epoch);
    state_.history.push_back(state_.logs);

    Results results{.values = {state_.logs.begin(), state_.logs.end()}};
    results.values.emplace_back(kRateColumn, rate);
    if (state_.folder.empty()) return results;
    const Monitor monitor = options_.monitor.value_or(Monitor{options_.validation ? "val_loss" : "loss"});
    const Logs best = loop_.state().best() != nullptr ? logs_in(*loop_.state().best()) : Logs();
    const double to_beat = best.contains(monitor.name) ? score_of(best, monitor) : NAN;
    const double score = score_of(state_.logs, monitor);
    // A callback may have logged another value on each rank.
    results.is_best = world_.gather(int{std::isnan(to_beat) ? !std::isnan(score) : score > to_beat})[0] != 0;
    return results;
  }

  void on_progress(const LoopProgress& now) override {
    if (!line_ || now.batch == now.batches) return;
    const double per_batch = (now.seconds - begun_at_.seconds) / static_cast<double>(now.batch - begun_at_.batch);
    const std::string left = format_duration(per_batch * static_cast<double>(now.batches - now.batch)) + " left";
    line_->update(status(measures_.logs_of(now.losses), left),
                  static_cast<double>(now.batch) / static_cast<double>(now.batches));
  }

  void on_epoch(const EpochRecord& epoch) override {
    if (line_) line_->print(status(state_.logs, format_duration(epoch.progress.seconds - begun_at_.seconds)));
  }

  std::function<Metadata()> save() const override {
    return [saved = SavedFit{options_.epochs, state_.batches, options_.accumulate, measures_.names(), state_.stop},
            data = data_record_] {
      return Metadata{{kStateKey, JsonFields<SavedFit>::write(saved)}, {kDataKey, data.to_text()}};
    };
  }

  LoopState restore(const Metadata& metadata) override {
    if (!metadata.contains(kStateKey)) {
      throw InvalidArgument("fit() did not write it. Call load_checkpoint(), and give first_epoch and another folder");
    }
    LoopState loop = LoopState::from_metadata(metadata);
    const auto saved = JsonFields<SavedFit>::read<SavedFit>(kStateKey, metadata.at(kStateKey));
    if (loop.position.batch > 0 && (saved.batches != state_.batches || saved.accumulate != options_.accumulate ||
                                    saved.names != measures_.names())) {
      throw InvalidArgument(fmt::format(
          "it was saved inside an epoch of {} batches with accumulate = {}, and now has {} with {}, or other metrics. "
          "Finish that epoch as it was begun",
          saved.batches, saved.accumulate, state_.batches, options_.accumulate));
    }
    if (const auto data = metadata.find(kDataKey); data != metadata.end()) {
      data_record_.require_continues(DataRecord::from_text(data->second), loop.position.batch > 0);
    }
    state_.stop = saved.stop && options_.epochs <= saved.epochs;
    return loop;
  }

  std::function<void()> report(const Facts& facts) const override {
    return [folder = state_.folder, state = loop_.state(), facts] { write_fit_report(folder, state, facts); };
  }

  bool should_stop() const {
    return (!state_.folder.empty() && is_interrupted()) || (options_.should_stop && options_.should_stop());
  }

  // Collective. Nothing if it was stopped.
  std::optional<Logs> validation_logs(const std::function<bool()>& should_stop) const {
    Logs logs;
    if (!options_.validation) return logs;
    const std::optional<Logs> means =
        measures_.of_data(state_.model, options_.validation->epoch(state_.epoch), world_, should_stop);
    if (!means) return std::nullopt;
    for (const auto& [name, value] : *means) logs["val_" + name] = value;
    return logs;
  }

  // Collective.
  void notify(std::function<void(FitState&)> Callback::*event) {
    for (const Callback& callback : options_.callbacks) {
      if (callback.*event) (callback.*event)(state_);
    }
    state_.stop = std::ranges::max(world_.gather(int{state_.stop})) != 0;
  }

  std::string status(const Logs& logs, const std::string& time) const {
    const Device device = current_device();
    std::string text =
        fmt::format("{}/{} {}:{} {}", state_.epoch + 1, options_.epochs, device.type(), device.index(), time);
    for (const auto& [name, value] : logs) text += fmt::format(", {} {:#.4g}", name, value);
    return text;
  }

  const FitOptions& options_;
  const LabelledBatches& data_;
  const World& world_;
  DataRecord data_record_;  // Empty if the run has no folder.
  Measures measures_;
  FitState state_;
  FitStep step_;
  std::optional<Progress> line_;  // If this rank shows progress.
  RunPosition begun_at_;          // Where this process began the epoch.
  std::optional<Logs> validated_;
  TrainingLoop loop_;
};

void check(const FitOptions& options) {
  if (options.first_epoch < 0 || options.first_epoch > options.epochs) {
    throw InvalidArgument(fmt::format("fit: epochs is {} and first_epoch is {}, expected 0 <= first_epoch <= epochs",
                                      options.epochs, options.first_epoch));
  }
  require_range("fit: accumulate", options.accumulate, 1, 65536);
  require_range("fit: save_minutes", options.save_minutes, 0, 1e6);
  if (options.folder.empty() && (options.resume || options.monitor)) {
    throw InvalidArgument(fmt::format("fit: {} needs a folder", options.resume ? "resume" : "monitor"));
  }
}

}  // namespace

std::vector<Logs> fit(Module& model, const Forward& forward, optim::Optimizer& optimizer, const LabelledBatches& data,
                      const FitOptions& options) {
  check(options);
  const World alone;
  const World& world = optimizer.parallel() != nullptr ? optimizer.parallel()->world() : alone;
  const DeviceScope on(device_of(model));
  std::optional<InterruptionScope> interruption;
  std::optional<RunFolder> folder;
  FitTask task(model, forward, optimizer, data, options, world);
  if (!options.folder.empty()) interruption.emplace();
  if (!options.folder.empty() && world.rank() == 0) folder.emplace(options.folder);

  model.set_training(false);
  const ModeScope ends_in_evaluation_mode(model, false);
  std::vector<Logs> history = task.run(folder ? &*folder : nullptr);
  // A signal to one rank ends all, once rank 0 has its files on the disk.
  const int signal = std::ranges::max(world.gather(interruption ? interrupting_signal() : 0));
  if (signal != 0) end_by_interruption(signal);
  return history;
}

}  // namespace berth

// What a TrainingLoop saves and restores, and when.
#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "berth/allocator/allocator.h"
#include "berth/core/ops/creation.h"
#include "berth/host/bytes.h"
#include "berth/host/log.h"
#include "berth/placement/config.h"
#include "berth/placement/devices.h"
#include "berth/placement/scope.h"
#include "berth/train/checkpoint.h"
#include "berth/train/data_parallel.h"
#include "berth/train/loop.h"
#include "host/progress.h"
#include "train/loop/run_writer.h"

namespace berth {
namespace {

// The values of all the model's random states, one after the other.
std::vector<float> read_random_states(const Module& model) {
  std::vector<float> all;
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.role == Role::kRandomState) std::ranges::copy(parameter.value.to_vector(), std::back_inserter(all));
  }
  return all;
}

void write_random_states(const Module& model, std::span<const float> all) {
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.role != Role::kRandomState) continue;
    const Tensor& state = parameter.value;
    state.copy_from(from_bytes(std::as_bytes(all.first(state.numel())), state.shape(), DType::kFloat32));
    all = all.subspan(state.numel());
  }
}

// Collective.
std::vector<std::vector<float>> gather_random_states(const Module& model, const World& world) {
  std::vector<std::vector<float>> all;
  if (world.size() == 1) return all;
  const std::vector<float> own = read_random_states(model);
  const std::string_view sent(reinterpret_cast<const char*>(own.data()), own.size() * sizeof(float));
  for (const std::string& bytes : world.gather_bytes(sent)) {
    bytes.copy(reinterpret_cast<char*>(all.emplace_back(own.size()).data()), sent.size());
  }
  return all;
}

// A copy would lie outside the CPU's memory limit. Under one, files are written from the live tensors, and training
// waits.
HostCopy how_to_snapshot() {
  return current_device().type() == "CPU" && has_memory_limit("CPU") ? HostCopy::kAvoid : HostCopy::kAlways;
}

// The tensors of the model's state_dict(), which are in the checkpoint's own memory if they are the averages.
Snapshot best_weights(const Module& model, const Snapshot& checkpoint, const LoopOptions& options) {
  const StateDict live = model.state_dict();
  if (!options.best_is_average) return Snapshot::of({live, options.model_metadata}, how_to_snapshot());
  Snapshot weights = weights_in(checkpoint, options.model_metadata);
  std::erase_if(weights.tensors, [&live](const auto& entry) { return !live.contains(entry.first); });
  return weights;
}

}  // namespace

void TrainingLoop::restore(const std::filesystem::path& checkpoint) {
  std::vector<float> random_states = read_random_states(model_);
  const Metadata metadata = load_checkpoint(checkpoint, model_, {optimizer_});
  LoopState saved;
  try {
    saved = task_.restore(metadata);
  } catch (const InvalidArgument& cause) {
    throw FileError(fmt::format("{}: cannot be resumed: {}", checkpoint.string(), cause.what()));
  }
  if (saved.arithmetic != state_.arithmetic) {
    log(LogLevel::kWarning, fmt::format("the run was on {} and is now on {}, so its weights will not be those of "
                                        "an unbroken run to the last bit",
                                        saved.arithmetic, state_.arithmetic));
  }
  // Each rank must go on dropping other elements. One that the run did not have before keeps the state that it had.
  if (const size_t rank = world_.rank(); rank > 0) {
    const bool is_saved = rank < saved.random_states.size() && saved.random_states[rank].size() == random_states.size();
    write_random_states(model_, is_saved ? saved.random_states[rank] : random_states);
  }
  saved.arithmetic = state_.arithmetic;
  state_ = std::move(saved);
  losses_.reset(state_.tally.losses);
  resumed_from_ = checkpoint;
}

void TrainingLoop::open_folder(const RunFolder* folder) {
  if (folder != nullptr) writer_ = std::make_unique<RunWriter>(folder->path(), resumed_from_);
  folder_ = world_.gather_bytes(folder != nullptr ? folder->path().string() : "")[0];
  task_.on_start();
  if (state_.best_epoch > 0 && !folder_.empty()) {
    // Later epochs are compared with the best one, so its weights must be there. A checkpoint that was taken from its
    // folder has left them behind, and its own must do.
    const bool is_lost = world_.gather(int{writer_ && !writer_->has_best()})[0] != 0;
    task_.restore_best(is_lost);
    if (is_lost) {
      state_.best_epoch = state_.history.back().progress.epoch;
      with_writer([this] {
        writer_->save_best(
            best_weights(model_, snapshot_checkpoint(model_, {optimizer_}, {}, how_to_snapshot()), options_));
        if (how_to_snapshot() == HostCopy::kAvoid) writer_->wait();
      });
    }
  }
  // Saving at once shows a folder that cannot be written, keeps options that were changed for this resume, and updates
  // the files that were behind the checkpoint. A run with nothing to save leaves another's folder as it is.
  saved_at_ = state_.position;
  const bool waits = writer_ && writer_->holds_other_run() && resumed_from_.empty();
  if (world_.gather(int{waits})[0] == 0) save();
}

bool TrainingLoop::is_time_to_save() const {
  const RunPosition& at = state_.position;
  // Saving inside an update would make the ranks add their gradients in another order.
  if (folder_.empty() || (state_.accumulated > 0 && world_.size() > 1)) return false;
  return at.step > saved_at_.step && at.seconds - saved_at_.seconds >= 60 * options_.save_minutes;
}

void TrainingLoop::save() {
  if (state_.accumulated > 0 && optimizer_.parallel() != nullptr) optimizer_.parallel()->synchronize();
  if (folder_.empty()) return;
  state_.tally.losses = losses_.read();
  state_.peak_reserved = std::max(state_.peak_reserved, get_memory_info(current_device()).peak_reserved);
  state_.random_states = gather_random_states(model_, world_);
  world_.barrier();
  with_writer([this] {
    writer_->wait();  // So that only one checkpoint is ever in memory.
    const int epoch = state_.position.epoch;
    const bool ends_epoch =
        state_.position.batch == 0 && !state_.history.empty() && state_.history.back().progress.epoch == epoch;
    Snapshot checkpoint = snapshot_checkpoint(model_, {optimizer_}, options_.model_metadata, how_to_snapshot());
    std::optional<Snapshot> best;
    if (ends_epoch && epoch == state_.best_epoch) best = best_weights(model_, checkpoint, options_);
    writer_->save_checkpoint(std::move(checkpoint), state_, task_.save());
    if (best) writer_->save_best(std::move(*best));
    if (ends_epoch && options_.save_period > 0 && (epoch - 1) % options_.save_period == 0) {
      writer_->keep_checkpoint(epoch - 1);
    }
    writer_->save_results(state_.history);
    if (how_to_snapshot() == HostCopy::kAvoid) writer_->wait();
  });
  saved_at_ = state_.position;
  saved_at_.seconds = seconds();
}

void TrainingLoop::report(std::string_view status) {
  if (state_.history.empty()) return;
  with_writer([&] {
    const Device device = current_device();
    const RunPosition& at = state_.position;
    std::function<void()> job = task_.report(
        {{"Status", fmt::format("{}, after {} epochs and {}", status, at.epoch, format_duration(at.seconds))},
         {"Device", fmt::format("{}: {}", device.name(), state_.arithmetic)},
         {"Memory", fmt::format("{} reserved at the peak, of a limit of {}", format_bytes(state_.peak_reserved),
                                format_bytes(device.allocator().stats().limit))}});
    if (job) writer_->add(std::move(job));
  });
  reported_at_ = Clock::now();
}

void TrainingLoop::write(std::function<void()> job) {
  with_writer([&] { writer_->add(std::move(job)); });
}

void TrainingLoop::wait_for_files() {
  with_writer([this] { writer_->wait(); });
}

void TrainingLoop::with_writer(const std::function<void()>& action) {
  if (writer_) timed(&TimeSpent::saving, action);
}

}  // namespace berth

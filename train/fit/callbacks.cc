// The callbacks that follow the best epoch. Those that keep its weights record its score in their file, and so take it
// up again when the run is resumed.
#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "berth/core/ops/creation.h"
#include "berth/train/data_parallel.h"
#include "berth/train/safetensors.h"
#include "host/files.h"
#include "host/text.h"
#include "train/fit/measure.h"

namespace berth {
namespace {

namespace fs = std::filesystem;

// Collective. Rank 0's value.
template <class T>
T from_first(const FitState& state, const T& own) {
  const DataParallel* parallel = state.optimizer.parallel();
  return parallel != nullptr ? parallel->world().gather(own)[0] : own;
}

// Collective. Gives every rank's model the `weights` of rank 0.
void load_from_first(const FitState& state, const StateDict& weights) {
  if (state.rank == 0) state.model.load_state_dict(weights);
  const DataParallel* parallel = state.optimizer.parallel();
  if (parallel == nullptr) return;
  for (const auto& [name, value] : state.model.state_dict()) value.copy_from(parallel->world().from_first(value));
}

// On the CPU. Only rank 0 gets any.
StateDict copy_weights(const FitState& state) {
  if (state.rank > 0) return {};
  const DeviceScope on(Device("cpu"));
  StateDict copy;
  for (const auto& [name, value] : state.model.state_dict()) {
    (copy[name] = empty(value.shape(), value.dtype())).copy_from(value);
  }
  return copy;
}

// Collective. The file that a resumed run wrote earlier, if any. Only rank 0 gets its contents, on the CPU.
std::optional<TensorFile> load_if_resumed(const FitState& state, const fs::path& path) {
  if (state.epoch == 0 || from_first(state, int{is_file(path)}) == 0) return std::nullopt;
  const DeviceScope on(Device("cpu"));
  return state.rank == 0 ? load_safetensors(path) : TensorFile();
}

// The best epoch so far.
struct Best {
  // Collective. As save() recorded it, unless that was for another monitor.
  static std::optional<Best> recorded_in(Metadata metadata, const Monitor& monitor, const FitState& state) {
    std::optional<Best> best;
    const std::optional<double> value = to_number(metadata["score"]);
    const std::optional<int64_t> epoch = to_integer(metadata["epoch"]);
    if (metadata["monitor"] == monitor.name && value && epoch) {
      best = {score_of({{monitor.name, *value}}, monitor), *epoch - 1};
    }
    return from_first(state, best);
  }

  // Whether the epoch that has just ended is better. One whose score is NaN never is.
  bool update(const FitState& state, const Monitor& monitor) {
    const double now = score_of(state.logs, monitor);
    if (!(now > score)) return false;
    *this = {now, state.epoch};
    return true;
  }

  double score = -INFINITY;  // Higher is better.
  int64_t epoch = -1;
};

void save(const fs::path& path, const FitState& state, const Monitor& monitor) {
  if (state.rank > 0) return;
  save_safetensors(path, {state.model.state_dict(),
                          {{"monitor", monitor.name},
                           {"score", fmt::format("{}", state.logs.at(monitor.name))},
                           {"epoch", std::to_string(state.epoch + 1)}}});
}

// Collective. Validates the weights of a file that records no score.
Best score_again(const fs::path& path, const StateDict& weights, const Monitor& monitor, const FitState& state) {
  const auto refuse = [&](std::string_view cause) {
    return FileError(
        fmt::format("{}: save_best cannot tell how good this file is: it records no {}, and {}. Move it, "
                    "or give another path",
                    path.string(), monitor.name, cause));
  };
  const StateDict own = copy_weights(state);
  try {
    load_from_first(state, weights);
  } catch (const InvalidArgument& cause) {
    throw refuse(fmt::format("is not of this model ({})", cause.what()));
  }
  const Logs logs = state.validate();
  load_from_first(state, own);
  if (!logs.contains(monitor.name)) throw refuse("validation does not give that");
  const double score = score_of(logs, monitor);
  return std::isnan(score) ? Best() : Best{score};
}

}  // namespace

Callback early_stopping(int patience, const Monitor& monitor) {
  if (patience < 1) {
    throw InvalidArgument(fmt::format("early_stopping: the patience is {}, expected 1 or more", patience));
  }
  struct Memory {
    Best best;
    std::optional<StateDict> weights;
    fs::path file;  // Empty if the run has no folder.
  };
  const auto memory = std::make_shared<Memory>();
  const auto on_start = [memory, monitor](FitState& state) {
    *memory = {.best = {.epoch = state.epoch - 1}};
    if (state.folder.empty()) return;
    std::string name = monitor.name;
    std::ranges::replace_if(
        name, [](unsigned char c) { return c < 0x80 && std::isalnum(c) == 0; }, '_');
    memory->file = state.folder / "weights" / fmt::format("early_stopping_{}.safetensors", name);
    std::optional<TensorFile> file = load_if_resumed(state, memory->file);
    if (const std::optional<Best> best = file ? Best::recorded_in(file->metadata, monitor, state) : std::nullopt) {
      memory->best = *best;
      memory->weights = std::move(file->tensors);
    }
  };
  const auto on_epoch = [memory, monitor, patience](FitState& state) {
    if (memory->best.update(state, monitor)) {
      memory->weights = copy_weights(state);
      if (!memory->file.empty()) save(memory->file, state, monitor);
    }
    state.stop |= state.epoch - memory->best.epoch >= patience;
  };
  const auto on_end = [memory](FitState& state) {
    if (memory->weights) load_from_first(state, *memory->weights);
    *memory = {};
  };
  return {.on_epoch = on_epoch, .on_end = on_end, .on_start = on_start};
}

Callback save_best(const fs::path& path, const Monitor& monitor) {
  const auto best = std::make_shared<Best>();
  const auto on_start = [=](FitState& state) {
    const std::optional<TensorFile> file = load_if_resumed(state, path);
    if (!file) return;
    const std::optional<Best> recorded = Best::recorded_in(file->metadata, monitor, state);
    *best = recorded ? *recorded : score_again(path, file->tensors, monitor, state);
  };
  const auto on_epoch = [=](FitState& state) {
    if (best->update(state, monitor)) save(path, state, monitor);
  };
  return {.on_epoch = on_epoch, .on_start = on_start};
}

Callback reduce_lr_on_plateau(const optim::PlateauOptions& options, const Monitor& monitor) {
  // It gets score_of(), for which higher is better.
  const optim::Plateau fresh(options, /*higher_is_better=*/true);
  const auto plateau = std::make_shared<optim::Plateau>();
  const auto on_start = [=](FitState& state) {
    *plateau = fresh;
    // The checkpoint's rates are already lowered, so this only counts.
    for (const Logs& logs : state.history) {
      if (logs.contains(monitor.name)) plateau->update(score_of(logs, monitor));
    }
    if (!state.schedule) return;
    state.schedule = [plateau, given = state.schedule](double progress) { return plateau->reduced(given(progress)); };
  };
  const auto on_epoch = [=](FitState& state) {
    plateau->step(state.optimizer, from_first(state, score_of(state.logs, monitor)));
  };
  return {.on_epoch = on_epoch, .on_start = on_start};
}

}  // namespace berth

#include "run_record.h"

#include <fmt/format.h>
#include <yaml-cpp/emitter.h>
#include <yaml-cpp/emittermanip.h>

#include <cstring>
#include <fstream>

#include "berth/allocator/error.h"

namespace berth::detect {
namespace {

void write(const std::filesystem::path& path, std::string_view text, std::ios::openmode mode = std::ios::trunc) {
  std::ofstream file(path, mode);
  if (!(file << text << '\n' << std::flush)) {
    throw FileError(fmt::format("cannot write {}: {}", path.string(), std::strerror(errno)));
  }
}

void emit(YAML::Emitter& yaml, const std::string& text) { yaml << YAML::DoubleQuoted << text; }

template <class Number>
void emit(YAML::Emitter& yaml, Number number) {
  // YAML 1.1 readers take 1e-05 for text unless it has a point.
  std::string text = fmt::format("{}", number);
  if (std::is_floating_point_v<Number> && text.find('.') == std::string::npos) text = fmt::format("{:#}", number);
  yaml << text;
}

template <class T>
void emit(YAML::Emitter& yaml, const std::optional<T>& value) {
  if (value) return emit(yaml, *value);
  yaml << YAML::Null;
}

}  // namespace

void start_record(const TrainingPlan& plan, const Device& device) {
  YAML::Emitter yaml;
  yaml << YAML::BeginMap;
  for_each_option(plan.options,
                  [&yaml](const char* name, const auto& value, const char* /*meaning*/) { emit(yaml << name, value); });
  emit(yaml << "device", device.name());
  yaml << YAML::EndMap;
  write(plan.folder / "args.yaml", yaml.c_str());
  write(plan.folder / "results.csv",
        "epoch,time,train/box_loss,train/cls_loss,train/dfl_loss,metrics/precision(B),metrics/recall(B),"
        "metrics/mAP50(B),metrics/mAP50-95(B),lr/pg0,lr/pg1,lr/pg2");
}

void record_epoch(const std::filesystem::path& folder, const EpochResult& epoch, const optim::Optimizer& optimizer) {
  const Losses& losses = epoch.progress.losses;
  const Score& score = epoch.scores.all;
  const double values[] = {epoch.progress.seconds,
                           losses[0],
                           losses[1],
                           losses[2],
                           score.precision,
                           score.recall,
                           score.map50,
                           score.map50_95,
                           optimizer.lr(Role::kWeight),
                           optimizer.lr(Role::kNormScale),
                           optimizer.lr(Role::kBias)};
  write(folder / "results.csv", fmt::format("{},{:.6g}", epoch.progress.epoch, fmt::join(values, ",")), std::ios::app);
}

}  // namespace berth::detect

#include <fmt/format.h>

#include <cmath>

#include "berth/detect/detector.h"
#include "berth/detect/trainer.h"
#include "berth/host/bytes.h"
#include "berth/placement/devices.h"
#include "berth/placement/scope.h"
#include "cli/device_options.h"
#include "cli/frontend.h"
#include "cli/profile_report.h"
#include "cli/progress.h"
#include "cli/scores.h"

namespace berth::cli {
namespace {

namespace fs = std::filesystem;

void announce(const detect::TrainingPlan& plan) {
  const detect::TrainOptions& options = plan.options;
  announce_precision(options.amp, plan.dtype);
  print_message("model      {}, {} parameters, {}\n", plan.architecture, plan.parameters,
                plan.from_scratch ? "from scratch (random weights)" : "from " + starting_weights(options));
  if (!plan.new_classes.empty()) {
    print_message("           it knows {} of the {} classes by name; the others start from random values\n",
                  plan.classes.size() - plan.new_classes.size(), plan.classes.size());
  }
  if (!plan.not_loaded.empty()) {
    print_message("           {} tensors were not loaded, as the file lacks them:\n", plan.not_loaded.size());
  }
  // A line for each layer.
  std::map<std::string, std::vector<std::string>> not_loaded;
  for (const std::string& name : plan.not_loaded) not_loaded[name.substr(0, name.rfind('.'))].push_back(name);
  for (const auto& [layer, names] : not_loaded) {
    print_message("             {}", names[0]);
    for (const std::string& name : std::span(names).subspan(1)) print_message(", {}", name.substr(layer.size()));
    print_message("\n");
  }
  if (!plan.frozen.empty()) print_message("frozen     {}\n", fmt::join(plan.frozen, ", "));
  print_message("data       {} train and {} val images, {} classes, at {} pixels\n", plan.train_images, plan.val_images,
                plan.classes.size(), *options.imgsz);
  announce_findings(plan.findings);
  const std::string length =
      options.epochs || options.steps ? fmt::format("{} epochs, {} batches", plan.epochs, plan.batches) : "batches";
  print_message("schedule   {} of {}{}, {} from a rate of {:.4g}\n", length, options.batch,
                options.time ? fmt::format(" for up to {}", format_duration(*options.time * 3600)) : "",
                options.optimizer, *options.lr0);
  if (plan.epochs_done + plan.batches_done > 0) {
    print_message("resume     after {} epochs and {} batches\n", plan.epochs_done, plan.batches_done);
  }
  print_message("folder     {}\n", plan.folder.string());
}

// Short enough to leave room for the bar on a terminal of 80 columns.
std::string status(const detect::TrainingProgress& now, const Device& device) {
  return fmt::format("{}/{} {}:{} {}, loss {:.2f}, {:.{}f} img/s, {} left", now.epoch, now.epochs, device.type(),
                     device.index(), format_bytes(get_memory_info(device).reserved), fmt::join(now.losses, " "),
                     now.images_per_s, now.images_per_s < 100 ? 1 : 0, format_duration(now.seconds_left));
}

// The losses and speed are the training batches', as are the three shares of time.
// A narrow line leaves out what the status line shows too.
std::string epoch_line(const detect::EpochResult& epoch, const detect::TrainingPlan& plan, const Device& device,
                       bool narrow) {
  const auto columns = fmt::runtime(narrow ? "{0:>9} {3} {4:>6} {5:>9} {6:>7} {7:>5} {8:>5} {9:>8}"
                                           : "{:>9} {:>6} {:>10} {} {:>7} {:>9} {:>8} {:>6} {:>5} {:>8} {:>8}");
  const auto fixed = [](double value, int digits = 3) {
    return std::isnan(value) ? "-" : fmt::format("{:.{}f}", value, digits);
  };
  const auto percent = [&](double share) { return fixed(100 * share, 0) + '%'; };
  const detect::TrainingProgress& now = epoch.progress;
  const std::string heading =
      fmt::format(columns, "epoch", "device", "memory", fmt::format("{:>7}", fmt::join(plan.loss_names, " ")), "mAP50",
                  "mAP50-95", "img/s", "data", "copy", "compute", "left");
  return ((now.epoch - plan.epochs_done) % 25 == 1 ? heading + '\n' : "") +
         fmt::format(columns, fmt::format("{}/{}", now.epoch, now.epochs),
                     fmt::format("{}:{}", device.type(), device.index()),
                     format_bytes(get_memory_info(device).reserved), fmt::format("{:7.3f}", fmt::join(now.losses, " ")),
                     fixed(epoch.scores.all.map50), fixed(epoch.scores.all.map50_95), fixed(now.images_per_s, 1),
                     percent(epoch.time.waiting_for_data), percent(epoch.time.copying), percent(epoch.time.computing),
                     format_duration(now.seconds_left));
}

// One word for a shell.
std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '/' || c == '.' || c == '_' || c == '-';
  };
  if (std::all_of(text.begin(), text.end(), is_plain)) return text;
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? R"('\'')" : std::string(1, c);
  return word + "'";
}

// Says why a run ended before its length, or did nothing, and how to go on.
std::string explain_ending(const detect::TrainingResult& result, const detect::TrainingPlan& plan) {
  const std::string go_on = "berth train resume=" + shell_word(RunFolder::checkpoint_in(result.folder));
  switch (result.ending) {
    case detect::StopReason::kStopped:
      return fmt::format("Stopped, and saved. To go on: {}\n", go_on);
    case detect::StopReason::kOutOfTime:
      return fmt::format("The time is up. To go on: {} time={:g}\n", go_on, 2 * *plan.options.time);
    case detect::StopReason::kOutOfPatience:
      return fmt::format("Stopped early, after {} epochs with no better mAP50-95. To go on: {} patience=0\n",
                         result.epochs - result.best.progress.epoch, go_on);
    case detect::StopReason::kFinished:
      break;
  }
  if (result.epochs > plan.epochs_done) return {};
  return fmt::format("The run had finished already. To extend it: {} epochs={}\n", go_on, 2 * result.epochs);
}

class Train final : public Command {
 public:
  void declare(Options& options) override {
    for_each_option(options_,
                    [&](const char* name, auto& value, const char* meaning) { options.add(name, value, meaning); });
    const size_t own = options.all.size();
    device_.declare_for_ranks(options);
    for (size_t i = 0; i < options.all.size(); ++i) {
      Option& option = options.all[i];
      // A placement log must be a new file, so a resumed run does not ask for the same again.
      const bool is_launch = i >= own && option.name != "placement_log";
      setters_[option.name] = [this, option, is_launch](const std::string& text) {
        option.set(option.name == "batch" && text == "auto" ? std::to_string(detect::kAutoBatch) : text);
        if (is_launch) options_.launch[option.name] = text;
      };
      option.set = [this, name = option.name](const std::string& text) { setters_[name](typed_[name] = text); };
    }
    options.add("resume", resume_, "A run's weights/last.safetensors, to go on from it with the options that it had");
    options.all.back().bare_value = "true";
  }

  Report run() override {
    frontend().outlive_terminal();
    const std::optional<fs::path> checkpoint = take_checkpoint();
    if (checkpoint) restore_options(*checkpoint);
    check(options_);
    Report report = device_.run_on_ranks([&](const World& world) { return train(checkpoint, world); });
    if (report.exit_code != kDone) frontend().end_if_interrupted();
    return report;
  }

 private:
  Report train(const std::optional<fs::path>& checkpoint, const World& world) {
    const Device device = current_device();
    Progress progress;
    detect::TrainingPlan plan;
    auto times = nlohmann::ordered_json::array();
    const auto on_start = [&](const detect::TrainingPlan& decided) {
      announce(plan = decided);
      frontend().defer_interruption();
    };
    const auto on_progress = [&](const detect::TrainingProgress& now) {
      if (frontend().is_interrupted()) return;  // The terminal may be gone.
      progress.update(status(now, device), static_cast<double>(now.batch) / static_cast<double>(now.batches));
    };
    const auto on_scores = [&](const detect::EpochResult& epoch) {
      progress.print(epoch_line(epoch, plan, device, progress.columns() < 110));
      times.push_back({{"seconds", epoch.time.seconds},
                       {"waiting_for_data", epoch.time.waiting_for_data},
                       {"copying", epoch.time.copying},
                       {"computing", epoch.time.computing}});
    };
    const auto on_profile = [&](const Profile& profile) { progress.print(profile_summary(profile, plan.folder)); };
    detect::TrainingCallbacks callbacks{.on_start = on_start,
                                        .on_progress = on_progress,
                                        .on_scores = on_scores,
                                        .on_profile = on_profile,
                                        .should_stop = [] { return frontend().is_interrupted(); },
                                        .on_scan = show_scan()};
    frontend().observe(callbacks);
    const detect::TrainingResult result = checkpoint ? detect::resume(*checkpoint, options_, callbacks, world)
                                                     : detect::train(options_, callbacks, world);
    if (result.ending == detect::StopReason::kStopped) {
      print_message("\n{}", explain_ending(result, plan));
      Report stopped{.exit_code = kFailed, .is_silent = true};
      if (result.best.progress.epoch > 0) stopped.json = report_scores(result.best.scores, plan.classes).json;
      return stopped;
    }
    Report report = summarize(result, plan, device);
    report.json["ranks"] = world.size();
    report.json["epoch_times"] = times;
    return report;
  }

  // Ultralytics writes `resume=true model=LAST`.
  std::optional<fs::path> take_checkpoint() {
    bool resumes = true;
    try {
      parse(resume_.value_or("false"), resumes);
    } catch (const InvalidArgument&) {
      return *resume_;
    }
    if (!resumes) return std::nullopt;
    if (options_.model.ends_with(".safetensors")) return typed_.extract("model").mapped();
    fs::path folder = fs::path(options_.project) / options_.name;
    if (fs::exists(folder.string() + "2")) {
      throw InvalidArgument(
          fmt::format("resume=true could mean {0}, {0}2 or a later run. Name one, as in resume={0}2", folder.string()));
    }
    return folder;
  }

  // What was typed wins, also over a saved option that says the same in another way.
  void restore_options(const fs::path& checkpoint) {
    options_ = detect::saved_options(checkpoint);
    if (typed_.contains("epochs")) options_.steps.reset();
    if (typed_.contains("steps")) options_.epochs.reset();
    if (typed_.contains("memory_limit")) options_.launch.erase("memory_fraction");
    if (typed_.contains("memory_fraction")) options_.launch.erase("memory_limit");
    // Under a launcher the number of ranks is its to say, and each takes its local device of the saved kind.
    if (const auto saved = options_.launch.find("device"); saved != options_.launch.end() && launched_ranks() > 1) {
      const std::vector<std::string> listed = split_devices(saved->second);
      if (std::ssize(listed) != launched_ranks())
        saved->second = listed[0].find("cpu") != std::string::npos ? "cpu" : "auto";
    }
    for (const auto& given : {options_.launch, typed_}) {
      for (const auto& [name, text] : given) {
        if (setters_.contains(name)) setters_[name](text);
      }
    }
  }

  static Report summarize(const detect::TrainingResult& result, const detect::TrainingPlan& plan,
                          const Device& device) {
    const std::string weights = result.folder / "weights" / "best.safetensors";
    Report report = report_scores(result.best.scores, plan.classes);
    report.text =
        fmt::format("{}Trained for {} on {}. Epoch {} was best, and is in {}\n{}", explain_ending(result, plan),
                    format_duration(result.seconds), device.name(), result.best.progress.epoch, weights, report.text);
    report.json.update({{"device", device.name()},
                        {"best_epoch", result.best.progress.epoch},
                        {"epochs", result.epochs},
                        {"ending", to_string(result.ending)},
                        {"folder", result.folder.string()},
                        {"weights", weights},
                        {"not_loaded", plan.not_loaded},
                        {"new_classes", plan.new_classes},
                        {"seconds", result.seconds},
                        {"recorded_steps", result.steps.runs},
                        {"replayed_steps", result.steps.replays},
                        {"copies", copies_json()},
                        {"peak_reserved_bytes", get_memory_info(device).peak_reserved}});
    if (plan.options.plots) mention_report(result.folder, report);
    if (plan.options.profile) report.json["profile"] = profile_files(result.folder);
    return report;
  }

  detect::TrainOptions options_;
  DeviceOptions device_;
  std::optional<std::string> resume_;
  std::map<std::string, std::function<void(const std::string&)>> setters_;
  std::map<std::string, std::string> typed_;
};

}  // namespace

std::unique_ptr<Command> train_command() { return std::make_unique<Train>(); }

}  // namespace berth::cli

#include "berth/allocator/bytes.h"
#include "berth/detect/trainer.h"
#include "berth/placement/devices.h"
#include "berth/placement/scope.h"
#include "device_options.h"
#include "interruption.h"
#include "profile_report.h"
#include "progress.h"
#include "scores.h"

namespace berth::cli {
namespace {

void announce(const detect::TrainingPlan& plan) {
  const detect::TrainOptions& options = plan.options;
  announce_precision(options.amp, plan.dtype);
  fmt::print(stderr, "model      {}, {} parameters, {}\n", plan.architecture, plan.parameters,
             plan.from_scratch ? "from scratch (random weights)" : "from " + options.model);
  for (const std::string& name : plan.not_loaded) {
    fmt::print(stderr, "           {} starts from scratch, as the number of classes differs\n", name);
  }
  fmt::print(stderr, "data       {} train and {} val images, {} classes, at {} pixels\n", plan.train_images,
             plan.val_images, plan.classes.size(), *options.imgsz);
  announce_findings(plan.findings);
  fmt::print(stderr, "schedule   {} epochs, {} batches of {}, {} from a rate of {:.4g}\n", plan.epochs, plan.batches,
             options.batch, options.optimizer, *options.lr0);
  fmt::print(stderr, "folder     {}\n", plan.folder.string());
}

// Short enough to leave room for the bar on a terminal of 80 columns.
std::string status(const detect::TrainingProgress& now, int epochs, const Device& device) {
  return fmt::format("{}/{} {}:{} {}, loss {:.2f} {:.2f} {:.2f}, {:.{}f} img/s, {} left", now.epoch, epochs,
                     device.type(), device.index(), format_bytes(get_memory_info(device).reserved), now.losses[0],
                     now.losses[1], now.losses[2], now.images_per_s, now.images_per_s < 100 ? 1 : 0,
                     format_duration(now.seconds_left));
}

// The losses and speed are the training batches', as are the three shares of time.
// A narrow line leaves out what the status line shows too.
std::string epoch_line(const detect::EpochResult& epoch, int epochs, const Device& device, bool narrow) {
  const auto columns =
      fmt::runtime(narrow ? "{0:>9} {3:>7} {4:>7} {5:>7} {6:>6} {7:>9} {8:>7} {9:>5} {10:>5} {11:>8}"
                          : "{:>9} {:>6} {:>10} {:>7} {:>7} {:>7} {:>7} {:>9} {:>8} {:>6} {:>5} {:>8} {:>8}");
  const auto fixed = [](double value, int digits = 3) { return fmt::format("{:.{}f}", value, digits); };
  const auto percent = [&](double share) { return fixed(100 * share, 0) + '%'; };
  const detect::TrainingProgress& now = epoch.progress;
  const std::string heading = fmt::format(columns, "epoch", "device", "memory", "box", "cls", "dfl", "mAP50",
                                          "mAP50-95", "img/s", "data", "copy", "compute", "left");
  return (now.epoch % 25 == 1 ? heading + '\n' : "") +
         fmt::format(columns, fmt::format("{}/{}", now.epoch, epochs),
                     fmt::format("{}:{}", device.type(), device.index()),
                     format_bytes(get_memory_info(device).reserved), fixed(now.losses[0]), fixed(now.losses[1]),
                     fixed(now.losses[2]), fixed(epoch.scores.all.map50), fixed(epoch.scores.all.map50_95),
                     fixed(now.images_per_s, 1), percent(epoch.time.waiting_for_data), percent(epoch.time.copying),
                     percent(epoch.time.computing), format_duration(now.seconds_left));
}

class Train final : public Command {
 public:
  void declare(Options& options) override {
    for_each_option(options_,
                    [&](const char* name, auto& value, const char* meaning) { options.add(name, value, meaning); });
    Option& batch =
        *std::find_if(options.all.begin(), options.all.end(), [](const Option& o) { return o.name == "batch"; });
    batch.set = [set = batch.set](const std::string& text) {
      set(text == "auto" ? std::to_string(detect::kAutoBatch) : text);
    };
    device_.declare(options);
  }

  Report run() override {
    check(options_);
    const Device device = device_.open();
    const DeviceScope on(device);
    Progress progress;
    detect::TrainingPlan plan;
    double seconds = 0;
    std::string farewell = "Stopped before any weights were saved";
    auto times = nlohmann::ordered_json::array();
    const auto on_start = [&](const detect::TrainingPlan& decided) {
      announce(plan = decided);
      defer_interruption();
    };
    const auto on_progress = [&](const detect::TrainingProgress& now) {
      stop_if_interrupted(farewell);
      progress.update(status(now, plan.epochs, device),
                      static_cast<double>(now.batch) / static_cast<double>(now.batches));
    };
    const auto on_epoch = [&](const detect::EpochResult& epoch) {
      seconds = epoch.progress.seconds;
      progress.print(epoch_line(epoch, plan.epochs, device, progress.columns() < 110));
      farewell = fmt::format("Stopped. The weights up to epoch {} are in {}", epoch.progress.epoch,
                             (plan.folder / "weights").string());
      times.push_back({{"seconds", epoch.time.seconds},
                       {"waiting_for_data", epoch.time.waiting_for_data},
                       {"copying", epoch.time.copying},
                       {"computing", epoch.time.computing}});
    };
    const auto on_profile = [&](const Profile& profile) { progress.print(profile_summary(profile, plan.folder)); };
    const auto [folder, best] = detect::train(options_, {on_start, on_progress, on_epoch, on_profile});

    const std::string weights = folder / "weights" / "best.safetensors";
    Report report = report_scores(best.scores, plan.classes);
    report.text = fmt::format("Trained for {} on {}. Epoch {} was best, and is in {}\n{}", format_duration(seconds),
                              device.name(), best.progress.epoch, weights, report.text);
    report.json.update({{"device", device.name()},
                        {"best_epoch", best.progress.epoch},
                        {"folder", folder.string()},
                        {"weights", weights},
                        {"seconds", seconds},
                        {"epoch_times", times},
                        {"copies", copies_json()},
                        {"peak_reserved_bytes", get_memory_info(device).peak_reserved}});
    if (options_.profile) report.json["profile"] = profile_files(folder);
    return report;
  }

 private:
  detect::TrainOptions options_;
  DeviceOptions device_;
};

}  // namespace

std::unique_ptr<Command> train_command() { return std::make_unique<Train>(); }

}  // namespace berth::cli

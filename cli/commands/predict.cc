#include <unistd.h>

#include <csignal>
#include <map>

#include "berth/placement/scope.h"
#include "cli/predict_options.h"
#include "cli/progress.h"
#include "cli/scores.h"
#include "host/interruption.h"

namespace berth::cli {
namespace {

// Such as "2 circle, 1 square".
std::string tally(const std::vector<detect::Detection>& detections, const std::vector<std::string>& classes) {
  std::map<int, int> counts;
  for (const detect::Detection& detection : detections) ++counts[detection.class_id];
  std::string text;
  for (const auto& [id, count] : counts) text += fmt::format("{}{} {}", text.empty() ? "" : ", ", count, classes[id]);
  return text.empty() ? "nothing" : text;
}

nlohmann::ordered_json describe(const detect::Prediction& prediction, const std::vector<std::string>& classes) {
  nlohmann::ordered_json entry{{"path", prediction.path}};
  if (prediction.frame) entry.update({{"frame", *prediction.frame}, {"seconds", prediction.seconds}});
  entry["width"] = prediction.size.width;
  entry["height"] = prediction.size.height;
  auto& boxes = entry["boxes"] = nlohmann::ordered_json::array();
  for (const auto& [box, id, score] : prediction.detections) {
    boxes.push_back(
        {{"class", id}, {"name", classes[id]}, {"score", score}, {"box", {box.x0, box.y0, box.x1, box.y1}}});
  }
  if (!prediction.picture.empty()) entry["picture"] = prediction.picture.string();
  return entry;
}

std::string line_for(const detect::Prediction& prediction, const std::vector<std::string>& classes) {
  const std::string frame =
      prediction.frame ? fmt::format(", frame {} at {:.2f}s", *prediction.frame, prediction.seconds) : "";
  return printable(fmt::format("{}{}: {}", prediction.path, frame, tally(prediction.detections, classes)));
}

class Predict final : public Command {
 public:
  void declare(Options& options) override {
    options.add("source", source_,
                "An image or video, a folder, a glob such as 'photos/**/*.jpg', a .txt list of paths, a camera's "
                "number, a stream's URL, - for standard input, or several as [a.jpg,b.mp4]");
    options_.declare(options);
  }

  Report run() override {
    if (source_.empty()) throw InvalidArgument("expected source= to name images, a video, a camera or a stream");
    options_.check();
    const Device device = options_.inference.device.open();
    const DeviceScope on(device);
    const detect::Model model = options_.inference.load();
    const detect::Predictor predictor(model);
    detect::StreamOptions options = options_.stream_options();
    options.should_stop = is_interrupted;
    // Until there are files to tidy up, Ctrl-C ends the process at once.
    options.folder = [make = options.folder] {
      defer_interruption();
      return make();
    };
    detect::PredictionStream stream(predictor, split_sources(source_), options);
    defer_interruption();
    announce_findings(stream.findings());

    Report report;
    if (prints_json()) begin_json_list({{"device", device.name()}}, "images");
    print_all(stream, predictor.classes());
    if (is_interrupted()) {
      if (prints_json()) print_json({{"interrupted", true}});
      std::fflush(stdout);
      end_by_interruption();
    }
    options_.results.mention(stream.folder(), report);
    if (!stream.folder().empty()) report.json["folder"] = stream.folder().string();
    if (options.files.pictures || options.files.crops) {
      report.text +=
          fmt::format("The {} in {}\n", stream.count() ? "pictures are" : "results are", stream.folder().string());
    }
    return report;
  }

 private:
  // Prints each result as soon as it is known, and keeps none.
  static void print_all(detect::PredictionStream& stream, const std::vector<std::string>& classes) {
    std::signal(SIGPIPE, SIG_IGN);  // A closed pipe is then an error, which leaves no temporary file.
    // On a terminal, the lines show the progress.
    const bool shows_progress = isatty(STDOUT_FILENO) == 0;
    const std::optional<int64_t> count = stream.count();
    Progress progress;
    int64_t done = 0;
    while (const std::optional<detect::Prediction> prediction = stream.next()) {
      if (prints_json()) {
        print_json_item(describe(*prediction, classes));
      } else {
        std::puts(line_for(*prediction, classes).c_str());
      }
      if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw FileError("cannot write to standard output");
      ++done;
      if (!shows_progress) continue;
      count ? progress.update(fmt::format("detecting {}/{}", done, *count),
                              static_cast<double>(done) / static_cast<double>(*count))
            : progress.update(fmt::format("detecting {}", done), 0);
    }
  }

  std::string source_;
  PredictOptions options_;
};

}  // namespace

std::unique_ptr<Command> predict_command() { return std::make_unique<Predict>(); }

}  // namespace berth::cli

#include "berth/detect/report.h"
#include "berth/placement/scope.h"
#include "cli/frontend.h"
#include "cli/inference_options.h"
#include "cli/progress.h"
#include "cli/result_options.h"
#include "cli/scores.h"

namespace berth::cli {
namespace {

void mention_unscored(const char* key, std::string_view lacker, const std::vector<std::string>& names, Report& report) {
  constexpr size_t kShown = 10;
  report.json[key] = names;
  if (names.empty()) return;
  report.text += fmt::format("Not scored, as the {} lacks {}:", lacker, names.size() == 1 ? "it" : "them");
  for (size_t i = 0; i < std::min(names.size(), kShown); ++i)
    report.text += (i == 0 ? " " : ", ") + printable(names[i]);
  report.text += names.size() > kShown ? fmt::format(" and {} more\n", names.size() - kShown) : "\n";
}

class Val final : public Command {
 public:
  void declare(Options& options) override {
    options.add("data", data_, "A data.yaml, a data set's folder, or an annotation file");
    options.add("val_data", val_data_, "Another of those, in place of its val split");
    options.add("split", split_, "train, val or test");
    options.add("strict", strict_, "Stop at any flaw in the data set");
    options.add("single_cls", single_cls_, "Treat all classes as one");
    options.add("plots", plots_, "Write report.html, and a picture of labels beside predictions");
    results_.declare(options);
    inference_.declare(options);
    inference_.device.declare_for_ranks(options);
  }

  Report run() override {
    if (data_.empty()) throw InvalidArgument("expected data= to name a data.yaml, or a data set's folder");
    const detect::Split split = detect::parse_split(split_);
    inference_.check();
    return inference_.device.run_on_ranks([&](const World& world) {
      try {
        return score(split, world);
      } catch (const Interrupted&) {
        frontend().end_if_interrupted();
        throw;
      }
    });
  }

 private:
  Report score(detect::Split split, const World& world) {
    const Device device = current_device();
    const detect::Model model = inference_.load();
    detect::Dataset dataset = detect::read_dataset(data_, {.splits = {split},
                                                           .strict = strict_,
                                                           .val_data = val_data_,
                                                           .on_progress = show_scan(),
                                                           .single_class = single_cls_ || is_single_class(model)});
    announce_findings(dataset.findings);
    // Objects of classes that are not scored take their share of the detections too.
    const int max_det = inference_.max_det.value_or(detect::default_max_det(dataset.images(split)));
    const detect::ScoredClasses classes = align_classes(dataset, model, single_cls_, inference_.nms.classes);
    const detect::EvaluationData data = inference_.batches(std::move(dataset.images(split)), model, world);
    const std::vector<detect::LabelledImage>& images = data.images();
    detect::ValidationOptions options{.inference = inference_.settings(), .single_cls = classes.single_cls};
    options.inference.nms.classes = classes.filter;
    options.inference.nms.max_det = max_det;
    if (world.rank() > 0) {
      evaluate(*model.detector, data, options, world);
      return {};
    }

    const std::filesystem::path folder = results_.make_folder(plots_);
    const std::vector<detect::OriginalId>& ids = dataset.class_ids(split);
    const bool has_ids = std::any_of(ids.begin(), ids.end(), [](const detect::OriginalId& id) { return !id.empty(); });
    if (results_.files.json) frontend().defer_interruption();
    detect::ResultFiles files(folder, images, dataset.classes, has_ids || classes.single_cls ? ids : model.class_ids,
                              results_.files);
    Progress progress;
    size_t done = 0;
    options.found = [&](int64_t image, const std::vector<detect::Detection>& detections) {
      if (frontend().is_interrupted()) throw Interrupted();
      files.add(image, detections);
      ++done;
      progress.update(fmt::format("scoring {}/{}", done, images.size()),
                      static_cast<double>(done) / static_cast<double>(images.size()));
    };
    const detect::Validation validation = evaluate(*model.detector, data, options, world);

    Report report = report_scores(validation.scores, dataset.classes);
    mention_unscored("only_in_data", "model", classes.only_in_data, report);
    mention_unscored("only_in_model", "data set", classes.only_in_model, report);
    const bool follows_data = !inference_.max_det && max_det > inference_.nms.max_det;
    report.text += fmt::format("COCO-style scores, with up to {} detections in an image{}\n", max_det,
                               follows_data ? ", to suit the densest one" : "");
    report.json["findings"] = findings_json(dataset.findings);
    report.json.update({{"max_det", max_det}, {"imgsz", *model.imgsz}, {"device", device.name()}});
    if (!folder.empty()) report.json["folder"] = folder.string();
    files.finish();
    results_.mention(files, report);
    if (!plots_) return report;

    const std::string scored = fmt::format("{} of the {} split, at {} pixels", images.size(), split_, *model.imgsz);
    detect::write_report(folder, {.title = fmt::format("Scores of {}", model.detector->architecture()),
                                  .facts = {{"Model", inference_.model},
                                            {"Data", val_data_.empty() ? data_ : val_data_},
                                            {"Images", scored},
                                            {"Device", fmt::format("{}: {}", device.name(), device.label())}},
                                  .classes = dataset.classes,
                                  .images = images,
                                  .validation = validation,
                                  .findings = dataset.findings});
    mention_report(folder, report);
    return report;
  }

  std::string data_;
  std::string val_data_;
  std::string split_ = "val";
  bool strict_ = false;
  bool single_cls_ = false;
  bool plots_ = false;
  ResultOptions results_{{"runs/detect", "val"}};
  InferenceOptions inference_{.nms = detect::kValidationNms, .margin = detect::kValidationMargin};
};

}  // namespace

std::unique_ptr<Command> val_command() { return std::make_unique<Val>(); }

}  // namespace berth::cli

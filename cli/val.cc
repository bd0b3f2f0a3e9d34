#include "berth/placement/scope.h"
#include "inference_options.h"
#include "scores.h"

namespace berth::cli {
namespace {

class Val final : public Command {
 public:
  void declare(Options& options) override {
    options.add("data", data_, "A data.yaml, or the folder that holds one");
    options.add("split", split_, "train, val or test");
    options.add("strict", strict_, "Stop at any flaw in the data set");
    inference_.declare(options);
  }

  Report run() override {
    if (data_.empty()) throw InvalidArgument("expected data= to name a data.yaml, or the folder that holds one");
    const detect::Split split = detect::parse_split(split_);
    const Device device = inference_.open();
    const DeviceScope on(device);
    const detect::Model model = inference_.load();
    detect::Dataset dataset = detect::read_dataset(data_, {.splits = {split}, .strict = strict_});
    announce_findings(dataset.findings);
    if (!model.classes.empty()) {
      match_classes(dataset, model.classes);
    } else if (std::ssize(dataset.classes) != model.detector->class_count()) {
      throw InvalidArgument(fmt::format("{} predicts {} unnamed classes, but {} has {}", inference_.model,
                                        model.detector->class_count(), data_, dataset.classes.size()));
    }

    const detect::EvaluationData images = inference_.batches(std::move(dataset.images(split)), model);
    Report report = report_scores(validate(*model.detector, images, inference_.settings()), dataset.classes);
    report.text += fmt::format("COCO-style scores, with up to {} detections in an image\n", inference_.nms.max_det);
    report.json.update({{"max_det", inference_.nms.max_det}, {"imgsz", *model.imgsz}, {"device", device.name()}});
    return report;
  }

 private:
  std::string data_;
  std::string split_ = "val";
  bool strict_ = false;
  InferenceOptions inference_{.nms = detect::kValidationNms, .margin = detect::kValidationMargin};
};

}  // namespace

std::unique_ptr<Command> val_command() { return std::make_unique<Val>(); }

}  // namespace berth::cli

#include "berth/detect/export.h"

#include "berth/host/bytes.h"
#include "berth/placement/scope.h"
#include "cli/command.h"
#include "cli/output_options.h"
#include "cli/progress.h"

namespace berth::cli {
namespace {

struct Sides {
  std::optional<int> height;
  std::optional<int> width;
};

// From "640", "480,640" or "[480,640]".
void parse(const std::string& text, Sides& sides) {
  const std::string list = text.starts_with('[') && text.ends_with(']') ? text.substr(1, text.size() - 2) : text;
  const size_t comma = list.find(',');
  cli::parse(list.substr(0, comma), sides.height);
  cli::parse(comma == std::string::npos ? list : list.substr(comma + 1), sides.width);
}

class Export final : public Command {
 public:
  void declare(Options& options) override {
    options.add("model", model_, "A weights file");
    options.add("format", format_, "onnx, or pt for Ultralytics");
    options.add("imgsz", imgsz_, "The input's side, or HEIGHT,WIDTH; by default what the model was trained at");
    options.add("half", settings_.half, "Float16 weights, and for onnx float16 arithmetic; the ports stay float32");
    options.add("batch", settings_.batch, "Images in the input");
    options.add("dynamic", settings_.dynamic, "Leave the input's batch, height and width open");
    options.add("opset", settings_.opset, "ONNX's operator set, from 11 to 23");
    options.add("nms", nms_, "true puts NMS into the file; false exports YOLO26's one-to-one head, which needs none");
    options.add("max_det", settings_.max_det, "With either, the rows of detections for each image");
    options.add("conf", conf_, "With nms=true, keep detections that score above this; 0.25");
    options.add("iou", settings_.iou, "With nms=true, the overlap at which a box is dropped; 0.7, or 0.5 for SSD");
    options.add("agnostic_nms", settings_.agnostic_nms, "With nms=true, let a box of any class drop another");
    options.add("project", project_, "With this or name, write into a folder PROJECT/NAME, and not beside the weights");
    options.add("name", name_, "That folder's name; a number is added if it exists");
    options.add("exist_ok", exist_ok_, "Write into that folder even if it exists, though never over a file");
  }

  Report run() override {
    check();
    const DeviceScope on("cpu");
    detect::Model model = detect::load_model(model_);
    // First the bytes, so that a refused option leaves no folder behind.
    const std::string bytes = format_ == "pt" ? pt_of(model) : onnx_of(model);
    std::filesystem::path beside = model_;
    if (project_ || name_) {
      const OutputOptions output{project_.value_or("runs/detect"), name_.value_or("export")};
      beside = output.make_folder(exist_ok_) / beside.filename();
    }
    const std::string path = detect::save_beside(beside, "." + format_, bytes);
    return {fmt::format("Exported {} to {} ({})\n", model.detector->architecture(), printable(path),
                        format_bytes(bytes.size())),
            {{"path", path}, {"format", format_}, {"bytes", bytes.size()}}};
  }

 private:
  void check() const {
    if (format_ != "onnx" && format_ != "pt") {
      throw InvalidArgument(fmt::format("format is '{}', expected onnx or pt", format_));
    }
    if (model_.empty() || detect::is_architecture(model_)) {
      throw InvalidArgument("expected model= to name the trained weights to export");
    }
    if (nms_ != true && (conf_ || settings_.iou.value_or(kDefaultNmsIou) != kDefaultNmsIou || settings_.agnostic_nms)) {
      throw InvalidArgument(
          "conf, iou and agnostic_nms are for the NMS inside the file; add nms=true, or leave them out");
    }
    const detect::ExportOptions defaults;
    if (format_ == "pt" && (nms_ || settings_.dynamic || settings_.batch != defaults.batch ||
                            settings_.opset != defaults.opset || imgsz_.height != imgsz_.width)) {
      throw InvalidArgument("nms, dynamic, batch, opset and two sides of imgsz are for format=onnx; leave them out");
    }
  }

  std::string pt_of(detect::Model& model) const {
    if (imgsz_.height) model.imgsz = detect::usable_imgsz(*model.detector, *imgsz_.height);
    return detect::to_pt(model, settings_.half);
  }

  std::string onnx_of(const detect::Model& model) const {
    detect::ExportOptions options = settings_;
    options.height = imgsz_.height;
    options.width = imgsz_.width;
    options.nms = nms_ == true;
    options.conf = conf_.value_or(options.conf);
    model.detector->prefer_nms_free(nms_ == false);
    return detect::to_onnx(model, options);
  }

  std::string model_;
  std::string format_ = "onnx";
  Sides imgsz_;
  std::optional<bool> nms_;
  std::optional<float> conf_;
  detect::ExportOptions settings_;
  std::optional<std::string> project_;
  std::optional<std::string> name_;
  bool exist_ok_ = false;
};

}  // namespace

std::unique_ptr<Command> export_command() { return std::make_unique<Export>(); }

}  // namespace berth::cli

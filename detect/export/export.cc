#include "berth/detect/export.h"

#include <fmt/core.h>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/detect/train_options.h"
#include "berth/placement/scope.h"
#include "berth/train/onnx.h"
#include "detect/export/class_names.h"
#include "host/divide_up.h"
#include "host/pending_file.h"
#include "host/require_range.h"
#include "host/text.h"

namespace berth::detect {
namespace {

// A dynamic export follows the ops on images of about this side, and then on larger ones.
constexpr int kDynamicExampleSide = 128;

// From NCHW images to what Ultralytics' own exports give.
Tensor output_of(const Detector& detector, const Tensor& images, const ExportOptions& options) {
  const DecodedDetections decoded = detector.detect(permute(images, {0, 2, 3, 1}));
  if (detector.is_nms_free()) return detector.select(decoded, {.conf = 0, .max_det = options.max_det}).rows;
  if (options.nms) {
    const NmsOptions nms{
        .conf = options.conf, .iou = options.iou, .max_det = options.max_det, .agnostic = options.agnostic_nms};
    return detector.select(decoded, nms).rows;
  }
  const Tensor near = slice(decoded.boxes, 2, 0, 2);
  const Tensor far = slice(decoded.boxes, 2, 2, 4);
  return transpose(concat({(near + far) * 0.5F, far - near, decoded.scores}, 2), 1, 2);
}

// Ultralytics reads the values as Python literals.
std::map<std::string, std::string> metadata_of(const Model& model, const ExportOptions& options, int height,
                                               int width) {
  const Detector& detector = *model.detector;
  std::string names;
  for (int id = 0; const std::string& name : exported_class_names(model)) {
    names += fmt::format("{}{}: {}", names.empty() ? "" : ", ", id++, quote(name));
  }
  const auto truth = [](bool value) { return value ? "True" : "False"; };
  std::string arguments = fmt::format("'batch': {}, 'dynamic': {}, 'half': {}, 'opset': {}, 'nms': {}", options.batch,
                                      truth(options.dynamic), truth(options.half), options.opset, truth(options.nms));
  if (options.nms) {
    arguments += fmt::format(", 'conf': {}, 'iou': {}, 'agnostic_nms': {}", options.conf,
                             options.iou.value_or(detector.traits().nms_iou), truth(options.agnostic_nms));
  }
  return {{"berth_onnx_version", "1"},
          {"description", fmt::format("{}, exported by Berth", detector.architecture())},
          {"resize", detector.traits().stretches ? "stretch" : "letterbox"},
          {"task", "detect"},
          {"stride", std::to_string(detector.stride())},
          {"batch", std::to_string(options.batch)},
          {"imgsz", fmt::format("[{}, {}]", height, width)},
          {"channels", "3"},
          {"names", "{" + names + "}"},
          {"args", "{" + arguments + "}"},
          {"end2end", truth(detector.is_nms_free())}};
}

void check(const Model& model, const ExportOptions& options) {
  if (!model.detector || model.detector->training()) {
    throw InvalidArgument("export_onnx: expected a detector in evaluation mode; call set_training(false) first");
  }
  if (options.nms && model.detector->is_nms_free()) {
    throw InvalidArgument("export_onnx: nms is set, and the detector uses its head that needs no NMS");
  }
  require_range("conf", options.conf, 0, 1);
  require_range("iou", options.iou.value_or(0), 0, 1);
  require_range("batch", options.batch, 1, kMaxBatch);
  require_range("max_det", options.max_det, 1, kMaxNmsCandidates);
}

}  // namespace

std::vector<std::string> exported_class_names(const Model& model) {
  std::vector<std::string> names = model.classes;
  const int count = model.detector->class_count();
  for (int id = 0; model.classes.empty() && id < count; ++id) names.push_back(std::to_string(id));
  if (std::ssize(names) != count) {
    throw InvalidArgument(fmt::format("export: got {} class names, expected the detector's {}", names.size(), count));
  }
  if (!std::ranges::all_of(names, [](const std::string& name) { return decode_utf8(name).has_value(); })) {
    throw InvalidArgument("export: the class names are not UTF-8");
  }
  return names;
}

std::string to_onnx(const Model& model, const ExportOptions& options) {
  check(model, options);
  const Detector& detector = *model.detector;
  const int trained_at = model.imgsz.value_or(detector.traits().imgsz);
  const int height = usable_imgsz(detector, options.height.value_or(trained_at));
  const int width = usable_imgsz(detector, options.width.value_or(trained_at));

  OnnxOptions onnx{.inputs = {{"images"}},
                   .outputs = {{"output0"}},
                   .name = detector.architecture(),
                   .metadata = metadata_of(model, options, height, width),
                   .opset = options.opset,
                   .half = options.half};
  Shape shape{options.batch, 3, height, width};
  if (options.dynamic) {
    const int64_t side = divide_up(kDynamicExampleSide, detector.stride()) * detector.stride();
    shape = {1, 3, side, side};
    onnx.inputs[0].dynamic_axes = {{0, "batch"}, {2, "height"}, {3, "width"}};
    onnx.outputs[0].dynamic_axes = {{1, "detections"}, {2, "anchors"}};
  }
  const DeviceScope on(detector.parameters().at(0).value.device());
  const auto network = [&](const Tensor& images) { return output_of(detector, images, options); };
  return berth::to_onnx(network, zeros(shape), onnx);
}

void export_onnx(const std::filesystem::path& path, const Model& model, const ExportOptions& options) {
  save_onnx(path, to_onnx(model, options));
}

std::filesystem::path save_beside(const std::filesystem::path& weights, std::string_view extension,
                                  std::string_view bytes) {
  std::filesystem::path path = std::filesystem::path(weights).replace_extension(extension);
  std::error_code ignored;
  for (int number = 2; std::filesystem::exists(std::filesystem::symlink_status(path, ignored)); ++number) {
    path.replace_filename(fmt::format("{}-{}{}", weights.stem().string(), number, extension));
  }
  PendingFile file(path);
  file.append(bytes);
  file.commit_new();
  return path;
}

}  // namespace berth::detect

#include "cli/predict_options.h"

#include "berth/detect/step.h"
#include "host/require_range.h"
#include "host/text.h"

namespace berth::cli {

void PredictOptions::declare(Options& options) {
  detect::ResultFileOptions& files = results.files;
  options.add("vid_stride", vid_stride, "Take every n-th frame of a video");
  options.add("stream_buffer", stream_buffer, "Take every frame of a camera or live stream, even if that lags");
  options.add("save", files.pictures, "Write each image or video with its detections drawn on");
  options.add("line_width", files.drawing.line_width, "Of the boxes, in pixels; by default it grows with the image");
  options.add("show_boxes", files.drawing.show_boxes, "Draw the boxes");
  options.add("show_labels", files.drawing.show_labels, "Give each box a tag with its class");
  options.add("show_conf", files.drawing.show_conf, "Add the score to the tag");
  options.add("save_crop", files.crops, "Also write each detection's part of the image, under crops/CLASS/");
  results.declare(options);
  inference.declare(options);
  inference.device.declare(options);
}

void PredictOptions::check() const {
  inference.check();
  require_range("line_width", results.files.drawing.line_width.value_or(1), 1, detect::kMaxLineWidth);
}

detect::PredictOptions PredictOptions::predict_options() const {
  return {.conf = inference.nms.conf,
          .iou = inference.nms.iou,
          .max_det = inference.max_det,
          .imgsz = inference.imgsz,
          .agnostic = inference.nms.agnostic,
          .classes = inference.nms.classes,
          .rect = inference.rect,
          .dtype = detect::compute_dtype(inference.amp)};
}

detect::StreamOptions PredictOptions::stream_options() const {
  return {.predict = predict_options(),
          .batch = inference.batch,
          .workers = inference.workers,
          .vid_stride = vid_stride,
          .stream_buffer = stream_buffer,
          .files = results.files,
          .folder = [wanted = results] { return wanted.make_folder(); }};
}

std::vector<std::string> split_sources(const std::string& text) {
  std::error_code ignored;
  if (!text.starts_with('[') || !text.ends_with(']') || std::filesystem::exists(text, ignored)) return {text};
  std::vector<std::string> sources;
  for (std::string_view rest = trim(std::string_view(text).substr(1, text.size() - 2)); !rest.empty();) {
    // Inside quotes, a comma is part of the name.
    const size_t closing = rest[0] == '\'' || rest[0] == '"' ? rest.find(rest[0], 1) : std::string_view::npos;
    const bool is_quoted = closing != std::string_view::npos;
    const size_t end = std::min(rest.find(',', is_quoted ? closing : 0), rest.size());
    sources.emplace_back(is_quoted ? rest.substr(1, closing - 1) : trim(rest.substr(0, end)));
    rest = trim(rest.substr(std::min(end + 1, rest.size())));
  }
  return sources;
}

}  // namespace berth::cli

#pragma once

#include "cli/inference_options.h"
#include "cli/result_options.h"

namespace berth::cli {

// The options of `berth predict`, but for its source.
struct PredictOptions {
  void declare(Options& options);
  void check() const;
  // Both need the model's device to be the current one. inference.device.open() gives it, and inference.load() the
  // model.
  detect::PredictOptions predict_options() const;
  detect::StreamOptions stream_options() const;

  ResultOptions results{{"runs/detect", "predict"}, {.pictures = true}};
  InferenceOptions inference{.batch = 4};
  int vid_stride = 1;
  bool stream_buffer = false;
};

// One source, or those of a list such as "[a.jpg, 'b c.mp4']".
std::vector<std::string> split_sources(const std::string& text);

}  // namespace berth::cli

#pragma once

#include "berth/detect/inference.h"
#include "cli/command.h"
#include "cli/output_options.h"

namespace berth::cli {

// Where `val` and `predict` write their detections, and in what forms.
struct ResultOptions {
  void declare(Options& options) {
    options.add("save_txt", files.labels, "Write each image's detections into labels/, as YOLO labels");
    options.add("save_conf", files.scores, "End each of those lines with the score");
    options.add("save_json", files.json, "Write predictions.json, for pycocotools or a COCO server");
    output.declare(options);
    options.add("exist_ok", exist_ok, "Write into the folder even if it exists");
  }

  // Empty if nothing will be written.
  std::filesystem::path make_folder(bool is_needed = false) const {
    return is_needed || files.pictures || files.crops || files.labels || files.json ? output.make_folder(exist_ok) : "";
  }

  void mention(const detect::ResultFiles& written, Report& report) const {
    mention(written.json().parent_path(), report);
  }
  void mention(const std::filesystem::path& folder, Report& report) const {
    const auto name = [&report](const char* key, const std::filesystem::path& path) {
      report.text += fmt::format("The detections are in {}\n", path.string());
      report.json[key] = path.string();
    };
    if (files.labels) name("labels", folder / detect::ResultFiles::kLabelsName);
    if (files.json) name("predictions", folder / detect::ResultFiles::kJsonName);
  }

  OutputOptions output;
  detect::ResultFileOptions files;
  bool exist_ok = false;
};

}  // namespace berth::cli

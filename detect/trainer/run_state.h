// What a checkpoint holds of a detector's run beside its tensors, and how that is written as metadata.
#pragma once

#include "berth/detect/report.h"

namespace berth::detect {

// Tells whether a split still has the same images and labels in the same order, wherever it lies.
struct SplitFingerprint {
  static SplitFingerprint of(const std::vector<LabelledImage>& images);
  bool operator==(const SplitFingerprint&) const = default;

  int64_t images = 0;
  int64_t boxes = 0;
  uint64_t checksum = 0;
};

// The part that the loop does not keep.
struct RunState {
  int batch_size = 0;  // That the loop's position counts in.
  Validation best;
  SplitFingerprint train;
  SplitFingerprint val;
};

struct SavedRun {
  TrainOptions options;
  std::string architecture;
  std::vector<std::string> classes;
  RunState state;
  LoopState loop;
  bool lacks_scores = false;  // Version 1 has no threshold, mAP75, scores by size or mistakes in `state.best`.
};

// What args.yaml holds.
std::string to_yaml(const TrainOptions& options);

// What a checkpoint needs beside the model's and the loop's metadata.
Metadata to_metadata(const TrainOptions& options, RunState state);
// Takes all of a checkpoint's metadata, of any version. Throws InvalidArgument.
SavedRun parse_run(const Metadata& metadata);
// The same from a checkpoint's file. Throws FileError.
SavedRun read_run(const std::filesystem::path& checkpoint);

// Fills in `run.state` and `run.loop` from the entry "progress" of version 1, which is a list of numbers.
void migrate_progress(std::string_view progress, SavedRun& run);

}  // namespace berth::detect

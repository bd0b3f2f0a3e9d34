// Labelled images, in one description for every file format. Nothing here writes into a data set.
#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "berth/detect/box.h"
#include "berth/detect/image.h"

namespace berth::detect {

enum class Split : uint8_t { kTrain, kVal, kTest };
inline constexpr std::array kSplits = {Split::kTrain, Split::kVal, Split::kTest};

std::string_view to_string(Split split);  // "train", "val" or "test"
Split parse_split(std::string_view name);

// An image that decodes. Each label has a known class, lies inside the upright image and has an area.
struct LabelledImage {
  std::filesystem::path path;
  ImageSize size;
  std::vector<Label> labels;
};

// One kind of flaw that reading worked around.
struct Finding {
  std::string kind;     // A stable name, such as "duplicate_box".
  std::string summary;  // What was wrong and what was done: "duplicate boxes, kept once".
  int64_t count = 0;
  std::vector<std::string> examples;  // The first few places.
};

// On one line: "duplicate boxes, kept once: 12 (labels/a.txt:3; labels/b.txt:7; ...)"
std::string to_string(const Finding& finding);

struct Dataset {
  std::filesystem::path source;  // The file that describes it, as an absolute path.
  std::vector<std::string> classes;
  std::array<std::vector<LabelledImage>, kSplits.size()> splits;
  std::vector<Finding> findings;

  const std::vector<LabelledImage>& images(Split split) const { return splits[static_cast<size_t>(split)]; }
  std::vector<LabelledImage>& images(Split split) { return splits[static_cast<size_t>(split)]; }
};

struct DatasetOptions {
  // Only these are read, and it is an error if one has no image. None means every split that the data set has.
  std::vector<Split> splits;
  bool strict = false;  // Makes any finding an error.
};

// Reads a data.yaml, or the folder that holds one, and decodes every image once to check it. Without a val split, a
// fifth of train is held out as one, always the same images, and a finding says so. Throws FileError.
Dataset read_dataset(const std::filesystem::path& data, const DatasetOptions& options = {});

// Renumbers the classes into the order of `names`, a model's. Throws InvalidArgument, and changes nothing, if the data
// set has a class that is not among them.
void match_classes(Dataset& dataset, const std::vector<std::string>& names);

struct ImageSource {
  std::vector<LabelledImage> images;  // By name, with no labels.
  std::vector<Finding> findings;      // The files that do not decode.
};

// One image file, or those in a folder and its subfolders. Throws FileError if there is none that decodes.
ImageSource read_source(const std::filesystem::path& source);

}  // namespace berth::detect

// Labelled images, in one description for every file format. Nothing here writes into a data set.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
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

enum class DatasetFormat : uint8_t { kYolo, kVoc, kCoco, kTfRecord };

std::string_view to_string(DatasetFormat format);  // "yolo", "voc", "coco" or "tfrecord"
DatasetFormat parse_dataset_format(std::string_view name);

// The id that a COCO file or a TFRecord gives an image or a class, as JSON text: 18, or "n01" with its quotes. Empty if
// there is none.
using OriginalId = std::string;

// An image that decodes. Each label has a known class, lies inside the upright image and has an area.
struct LabelledImage {
  // Its file. For an image inside a TFRecord this is only a name to show, such as "train.record/cat.jpg".
  std::filesystem::path path;
  ImageSize size;
  std::vector<Label> labels;
  OriginalId id;
  uint64_t checksum = 0;  // A CRC-64 of its encoded bytes.
  int orientation = 1;    // EXIF's, from 1 to 8. `size`, `labels` and read_image() have it applied.
  // Gives the encoded bytes of an image that is no file of its own. Called on several threads at once.
  std::function<std::string()> embedded;
};

// The pixels, wherever the image lies, as image.h's functions of this name give a file's.
Image read_image(const LabelledImage& image);
Image read_image(const LabelledImage& image, ImageSize size);
// The JPEG, PNG, WebP, TIFF or BMP bytes behind them.
std::string read_encoded(const LabelledImage& image);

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
  std::filesystem::path source;  // The file or folder that describes it, as an absolute path.
  std::vector<std::string> classes;
  std::array<std::vector<LabelledImage>, kSplits.size()> splits;
  std::vector<Finding> findings;
  DatasetFormat format = DatasetFormat::kYolo;
  // One for each class, in each split that was read. Splits may number the same class differently.
  std::array<std::vector<OriginalId>, kSplits.size()> split_class_ids;

  const std::vector<OriginalId>& class_ids(Split split) const { return split_class_ids[static_cast<size_t>(split)]; }
  const std::vector<LabelledImage>& images(Split split) const { return splits[static_cast<size_t>(split)]; }
  std::vector<LabelledImage>& images(Split split) { return splits[static_cast<size_t>(split)]; }
};

struct DatasetOptions {
  // Only these are read, and it is an error if one has no image. None means every split that the data set has.
  std::vector<Split> splits;
  bool strict = false;  // Makes any finding an error.
  // Another data set, in any format, that takes the val split's place: its own val split, or else its only one.
  std::filesystem::path val_data;
  // Without a val split, a fifth of train becomes one, always the same images, and a finding says so.
  bool hold_out = true;
  // Remembers which images of a large split decode, in $XDG_CACHE_HOME/berth, and skips them until they change.
  bool scan_cache = true;
  // Called on the caller's thread, now and then while a split's images are checked.
  std::function<void(Split split, int64_t done, int64_t total)> on_progress;
  // The caller will merge all classes into one, so a label may have a class that the data set does not list.
  bool single_class = false;
};

// `data` is a data.yaml, a data set's folder, or one annotation file or glob of TFRecords, in any of the formats. Every
// image is decoded once to check it. Each image, label file, list and box in a folder is used, belongs to a split that
// was not asked for, or is counted in a finding. Throws FileError.
Dataset read_dataset(const std::filesystem::path& data, const DatasetOptions& options = {});

// Renumbers the classes into the order of `names`, a model's. A name that is not there as it is spelled may differ in
// case. Throws InvalidArgument, and changes nothing, if the data set has a class that is not among them.
void match_classes(Dataset& dataset, const std::vector<std::string>& names);

struct ImageSource {
  std::vector<LabelledImage> images;  // By name, with no labels.
  std::vector<Finding> findings;      // The files that do not decode.
};

// One image file, those in a folder and its subfolders, or those that match a glob, in which ** stands for any folders.
// Videos are counted in a finding. Throws FileError if there is no image that decodes.
ImageSource read_source(const std::filesystem::path& source);

}  // namespace berth::detect

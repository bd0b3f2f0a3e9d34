#include "berth/detect/dataset.h"

#include <fmt/core.h>

#include <map>
#include <set>
#include <tuple>
#include <unordered_map>

#include "berth/kernels/thread_pool.h"
#include "berth/train/loader.h"
#include "codecs.h"
#include "files.h"
#include "reader.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;

constexpr FindingKind kUnreadableImage{"unreadable_image", "images that cannot be read, skipped"};
constexpr FindingKind kSwappedCorners{"swapped_corners", "boxes with swapped corners, reordered"};
constexpr FindingKind kClippedBox{"clipped_box", "boxes over the image's edge, clipped"};
constexpr FindingKind kEmptyBox{"empty_box", "boxes with no area inside the image, dropped"};
constexpr FindingKind kDuplicateBox{"duplicate_box", "duplicate boxes, kept once"};
constexpr FindingKind kSharedImage{"shared_image", "images that are in train too, which flatters the scores"};
constexpr FindingKind kHeldOut{"held_out", "images held out of train, since there is no val split"};
constexpr FindingKind kMissingSplit{"missing_split", "splits that are named but not there, ignored"};

constexpr size_t kMaxExamples = 3;
constexpr int kHoldOutOneIn = 5;
// A box that overshoots by fewer pixels was only rounded, and is clipped without a finding.
constexpr float kRoundingSlack = 0.5F;

struct ScannedImage {
  LabelledImage image;
  size_t content_hash;
  RawImage* raw;
};

// Decodes each image, as small as its format allows, and leaves out those that fail. Throws if all do.
std::vector<ScannedImage> scan(std::vector<RawImage>& images, std::vector<Finding>& findings) {
  const auto scan_one = [&](int64_t index) {
    const fs::path& path = images[index].path;
    const std::string bytes = read_file(path, kMaxImageFileBytes);
    return ScannedImage{
        {path, decode_image(bytes, {1, 1}, path).size}, std::hash<std::string>()(bytes), &images[index]};
  };
  Loader<ScannedImage> loader(std::ssize(images), scan_one, {.workers = num_threads(), .prefetch = 256});
  std::vector<ScannedImage> scanned;
  for (size_t i = 0; i < images.size(); ++i) {
    try {
      scanned.push_back(*loader.next());
    } catch (const FileError& error) {
      if (images.size() == 1) throw;
      if (scanned.empty() && i + 1 == images.size()) {
        throw FileError(fmt::format("none of {} images can be read. The last is {}", images.size(), error.what()));
      }
      note(findings, kUnreadableImage, error.what());
    }
  }
  return scanned;
}

std::string place_of(const RawImage& image, const RawLabel& label) {
  return fmt::format("{}:{}", image.label_file.string(), label.line);
}

void check_classes(const std::vector<RawImage>& images, int classes) {
  std::set<int32_t> used;
  std::string first_unknown;
  for (const RawImage& image : images) {
    for (const RawLabel& raw : image.labels) {
      const int32_t id = raw.label.class_id;
      used.insert(id);
      if (first_unknown.empty() && (id < 0 || id >= classes)) {
        first_unknown = fmt::format("{}: the class is {}, expected 0 to {}", place_of(image, raw), id, classes - 1);
      }
    }
  }
  if (first_unknown.empty()) return;
  const bool from_one = *used.begin() >= 1 && *used.rbegin() == classes;
  throw FileError(first_unknown +
                  (from_one ? ". No label has class 0, so the ids seem to count from 1: subtract 1 from each" : ""));
}

std::vector<Label> clean_labels(const RawImage& image, ImageSize size, std::vector<Finding>& findings) {
  std::vector<Label> labels;
  std::set<std::tuple<int32_t, float, float, float, float>> seen;
  for (const RawLabel& raw : image.labels) {
    const auto report = [&](const FindingKind& kind) { note(findings, kind, place_of(image, raw)); };
    Label label = raw.label;
    const Box& given = raw.label.box;
    const Box ordered{std::min(given.x0, given.x1) * size.width, std::min(given.y0, given.y1) * size.height,
                      std::max(given.x0, given.x1) * size.width, std::max(given.y0, given.y1) * size.height};
    const Box& box = label.box = ordered.clipped_to(size.bounds());
    if (box.area() <= 0) {
      report(kEmptyBox);
    } else if (!seen.emplace(label.class_id, box.x0, box.y0, box.x1, box.y1).second) {
      report(kDuplicateBox);
    } else {
      if (given.width() < 0 || given.height() < 0) report(kSwappedCorners);
      if (std::max(ordered.width() - box.width(), ordered.height() - box.height()) > kRoundingSlack)
        report(kClippedBox);
      labels.push_back(label);
    }
  }
  return labels;
}

// Moves a share of `train` into the result. The choice depends on the number of images alone.
std::vector<RawImage> hold_out(std::vector<RawImage>& train, const fs::path& source, std::vector<Finding>& findings) {
  const int64_t count = std::ssize(train);
  if (count < 2) throw FileError(source.string() + ": has no val split, and one image is too few to hold any out");
  const std::vector<int64_t> ranks = permutation(count, 0, 0);
  std::vector<RawImage> kept;
  std::vector<RawImage> held;
  for (int64_t i = 0; i < count; ++i) {
    (ranks[i] < std::max<int64_t>(1, count / kHoldOutOneIn) ? held : kept).push_back(std::move(train[i]));
  }
  for (const RawImage& image : held) note(findings, kHeldOut, image.path);
  train = std::move(kept);
  return held;
}

std::map<Split, std::vector<RawImage>> read_splits(const DatasetReader& reader, const std::vector<Split>& asked,
                                                   std::vector<Finding>& findings) {
  const auto wanted = [&](Split split) {
    return asked.empty() ? reader.names(split) || (split == Split::kVal && reader.names(Split::kTrain))
                         : std::find(asked.begin(), asked.end(), split) != asked.end();
  };
  std::map<Split, std::vector<RawImage>> splits;
  const auto read = [&](Split split) {
    splits[split] = reader.read(split, findings);
    check_classes(splits[split], static_cast<int>(reader.classes().size()));
  };

  if (reader.names(Split::kTrain) && !reader.names(Split::kVal) && (wanted(Split::kTrain) || wanted(Split::kVal))) {
    read(Split::kTrain);
    splits[Split::kVal] = hold_out(splits[Split::kTrain], reader.source(), findings);
  }
  for (const Split split : kSplits) {
    try {
      if (!wanted(split)) {
        splits.erase(split);
      } else if (!splits.contains(split)) {
        read(split);
      }
    } catch (const SplitNotFound&) {
      // Exports often name a test split that they do not hold.
      if (!asked.empty() || split != Split::kTest || splits.empty()) throw;
      note(findings, kMissingSplit, "test");
    }
  }
  if (splits.empty()) read(Split::kTrain);  // Its error says how to name one.
  return splits;
}

}  // namespace

void note(std::vector<Finding>& findings, const FindingKind& kind, std::string place) {
  auto finding =
      std::find_if(findings.begin(), findings.end(), [&](const Finding& it) { return it.kind == kind.kind; });
  if (finding == findings.end())
    finding = findings.insert(finding, {std::string(kind.kind), std::string(kind.summary)});
  ++finding->count;
  if (finding->examples.size() < kMaxExamples) finding->examples.push_back(std::move(place));
}

std::string_view to_string(Split split) {
  constexpr std::string_view kNames[] = {"train", "val", "test"};
  return kNames[static_cast<size_t>(split)];
}

Split parse_split(std::string_view name) {
  for (const Split split : kSplits) {
    if (name == to_string(split)) return split;
  }
  throw InvalidArgument(fmt::format("the split is \"{}\", expected train, val or test", name));
}

std::string to_string(const Finding& finding) {
  std::string places;
  for (const std::string& example : finding.examples) places += (places.empty() ? "" : "; ") + example;
  return fmt::format("{}: {} ({}{})", finding.summary, finding.count, places,
                     finding.count > std::ssize(finding.examples) ? "; ..." : "");
}

Dataset read_dataset(const fs::path& data, const DatasetOptions& options) {
  const std::unique_ptr<DatasetReader> reader = open_yolo(data);
  Dataset dataset{.source = reader->source(), .classes = reader->classes()};
  std::set<size_t> train_hashes;
  for (auto& [split, images] : read_splits(*reader, options.splits, dataset.findings)) {
    for (ScannedImage& scanned : scan(images, dataset.findings)) {
      if (split == Split::kTrain) {
        train_hashes.insert(scanned.content_hash);
      } else if (train_hashes.contains(scanned.content_hash)) {
        note(dataset.findings, kSharedImage, scanned.image.path);
      }
      scanned.image.labels = clean_labels(*scanned.raw, scanned.image.size, dataset.findings);
      dataset.images(split).push_back(std::move(scanned.image));
    }
  }

  const std::vector<LabelledImage>& train = dataset.images(Split::kTrain);
  if (!train.empty() &&
      std::all_of(train.begin(), train.end(), [](const auto& image) { return image.labels.empty(); })) {
    throw FileError(fmt::format("{}: none of the {} train images, such as {}, has a box", dataset.source.string(),
                                train.size(), train.front().path.string()));
  }
  if (options.strict && !dataset.findings.empty()) {
    std::string message = dataset.source.string() + ": strict reading allows no findings, and there are these:";
    for (const Finding& finding : dataset.findings) message += "\n  " + to_string(finding);
    throw FileError(message);
  }
  return dataset;
}

void match_classes(Dataset& dataset, const std::vector<std::string>& names) {
  if (dataset.classes == names) return;
  std::unordered_multimap<std::string_view, int32_t> ids;
  std::string listed;
  for (int32_t id = 0; id < std::ssize(names); ++id) {
    ids.emplace(names[id], id);
    if (id < 10) listed += (id == 0 ? "" : ", ") + names[id];
  }
  std::vector<int32_t> new_ids;
  for (const std::string& name : dataset.classes) {
    if (ids.count(name) != 1) {
      throw InvalidArgument(fmt::format("{}: its class \"{}\" is {} the model's {} classes: {}{}",
                                        dataset.source.string(), name,
                                        ids.contains(name) ? "more than one of" : "not among", names.size(), listed,
                                        names.size() > 10 ? ", ..." : ""));
    }
    new_ids.push_back(ids.find(name)->second);
  }
  for (std::vector<LabelledImage>& images : dataset.splits) {
    for (LabelledImage& image : images) {
      for (Label& label : image.labels) label.class_id = new_ids[label.class_id];
    }
  }
  dataset.classes = names;
}

ImageSource read_source(const fs::path& source) {
  std::vector<RawImage> files;
  for (fs::path& path : is_folder(source) ? list_images(source) : std::vector{source})
    files.push_back({std::move(path)});
  if (files.empty()) throw FileError(source.string() + ": holds no JPEG, PNG, WebP or BMP image");
  ImageSource result;
  for (ScannedImage& scanned : scan(files, result.findings)) result.images.push_back(std::move(scanned.image));
  return result;
}

}  // namespace berth::detect

#include "yolo_labels.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <map>

#include "files.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;

constexpr FindingKind kMissingLabels{"missing_label_file", "images with no label file, used as backgrounds"};
constexpr FindingKind kEmptyLabels{"empty_label_file", "images with an empty label file, used as backgrounds"};
constexpr FindingKind kOrphanLabels{"orphan_label_file", "label files with no image, ignored"};

constexpr uint64_t kMaxLabelFileBytes = 64 << 20;
// No fraction of an image is meant to be this far from 0.
constexpr double kMaxFraction = 2;

double parse_number(std::string_view word) {
  const std::string_view digits = word.substr(word.starts_with('+') ? 1 : 0);
  double value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || end != digits.data() + digits.size() || !std::isfinite(value)) {
    throw Error(fmt::format("expected a number, and found \"{:.40}\"", word));
  }
  return value;
}

std::vector<double> parse_numbers(std::string row) {
  // Commas separate values, unless the row has its values without them and they all sit inside numbers: "1 0,5 0,25".
  const std::vector<std::string_view> words = split_text(row, " \t;");
  const auto has_decimal_comma = [](std::string_view word) {
    return word.find('.') == std::string_view::npos && word.find(',') == word.rfind(',') && word.front() != ',' &&
           word.back() != ',';
  };
  if (words.size() >= 5 && std::all_of(words.begin(), words.end(), has_decimal_comma)) {
    std::replace(row.begin(), row.end(), ',', '.');
  }
  std::vector<double> values;
  for (const std::string_view word : split_text(row, " \t;,")) values.push_back(parse_number(word));
  return values;
}

Label parse_row(const std::vector<double>& values, size_t keypoint_values) {
  const size_t count = values.size();
  const bool is_box = count == 5 || count == 5 + keypoint_values;
  if (!is_box && keypoint_values != 0) {
    throw Error(fmt::format("has {} values, and kpt_shape asks for {}", count, 5 + keypoint_values));
  }
  if (!is_box && (count < 7 || count % 2 == 0)) {
    throw Error(
        fmt::format("has {} values, expected \"class x y width height\", or a class and a polygon's x y pairs", count));
  }
  if (values[0] != std::floor(values[0]) || std::abs(values[0]) > 1e9) {
    throw Error(fmt::format("the class is {}, expected a whole number", values[0]));
  }
  for (size_t i = 1; i < (is_box ? 5 : count); ++i) {
    if (std::abs(values[i]) > kMaxFraction) {
      throw Error(fmt::format(
          "{} looks like pixels; YOLO labels are fractions of the image's width and height, from 0 to 1", values[i]));
    }
  }

  const auto corners = [&](double x0, double y0, double x1, double y1) {
    return Label{{static_cast<float>(x0), static_cast<float>(y0), static_cast<float>(x1), static_cast<float>(y1)},
                 static_cast<int32_t>(values[0])};
  };
  double x0 = values[1];
  double y0 = values[2];
  if (is_box) return corners(x0 - values[3] / 2, y0 - values[4] / 2, x0 + values[3] / 2, y0 + values[4] / 2);
  double x1 = x0;
  double y1 = y0;
  for (size_t i = 3; i < count; i += 2) {
    x0 = std::min(x0, values[i]);
    x1 = std::max(x1, values[i]);
    y0 = std::min(y0, values[i + 1]);
    y1 = std::max(y1, values[i + 1]);
  }
  return corners(x0, y0, x1, y1);
}

std::vector<RawLabel> parse_file(const fs::path& path, int keypoint_values) {
  const std::string text = read_text(path, kMaxLabelFileBytes);
  std::vector<RawLabel> labels;
  int line = 1;
  for (size_t begin = 0; begin < text.size(); ++line) {
    const size_t end = std::min(text.find('\n', begin), text.size());
    const std::string_view row = std::string_view(text).substr(begin, end - begin);
    begin = end + 1;
    try {
      const std::vector<double> values = parse_numbers(std::string(row.substr(0, row.find('#'))));
      if (!values.empty()) labels.push_back({parse_row(values, keypoint_values), line});
    } catch (const Error& error) {
      throw FileError(fmt::format("{}:{}: {}", path.string(), line, error.what()));
    }
  }
  return labels;
}

// Where the labels of a folder of images may be, in order: under `labels` in place of the last `images`, or beside
// them.
std::vector<fs::path> label_folders(const fs::path& folder) {
  const std::string path = folder.native() + '/';
  constexpr std::string_view kImages = "/images/";
  const size_t at = lowercase(path).rfind(kImages);
  if (at == std::string::npos) return {folder};
  const auto swapped = [&](const char* labels) {
    return fs::path(std::string(path).replace(at, kImages.size(), labels)).parent_path();
  };
  return {is_folder(swapped("/Labels/")) ? swapped("/Labels/") : swapped("/labels/"), folder};
}

// Lists each folder once, so that a label's extension may be in any case and the files left over are known.
class LabelIndex {
 public:
  // Empty if the image has no label file.
  fs::path claim(const fs::path& image) {
    auto [places, is_new] = places_.try_emplace(image.parent_path());
    if (is_new) places->second = label_folders(image.parent_path());
    for (const fs::path& folder : places->second) {
      Files& files = files_in(folder);
      const auto found = files.find(image.stem());
      if (found == files.end()) continue;
      found->second.claimed = true;
      return folder / found->second.name;
    }
    return {};
  }

  void note_orphans(std::vector<Finding>& findings) const {
    for (const auto& [folder, files] : folders_) {
      for (const auto& [stem, file] : files) {
        if (!file.claimed && stem != "classes") note(findings, kOrphanLabels, fs::path(folder) / file.name);
      }
    }
  }

 private:
  struct File {
    std::string name;
    bool claimed = false;
  };
  using Files = std::map<std::string, File>;  // By stem.

  Files& files_in(const fs::path& folder) {
    auto [files, is_new] = folders_.try_emplace(folder);
    if (is_new && is_folder(folder)) {
      for (const fs::directory_entry& entry : list_folder(folder)) {
        const fs::path& path = entry.path();
        if (lowercase(path.extension()) == ".txt") files->second[path.stem()] = {path.filename()};
      }
    }
    return files->second;
  }

  std::map<std::string, std::vector<fs::path>> places_;  // By image folder.
  std::map<std::string, Files> folders_;
};

}  // namespace

std::vector<RawImage> read_yolo_labels(std::vector<fs::path> images, int keypoint_values, bool whole_folders,
                                       std::vector<Finding>& findings) {
  LabelIndex index;
  std::vector<RawImage> labelled;
  bool found_any = false;
  for (fs::path& path : images) {
    RawImage& image = labelled.emplace_back(RawImage{std::move(path)});
    image.label_file = index.claim(image.path);
    if (image.label_file.empty()) {
      note(findings, kMissingLabels, image.path);
      continue;
    }
    found_any = true;
    image.labels = parse_file(image.label_file, keypoint_values);
    if (image.labels.empty()) note(findings, kEmptyLabels, image.label_file);
  }
  if (!found_any && !labelled.empty()) {
    const fs::path& first = labelled.front().path;
    std::string tried;
    for (const fs::path& folder : label_folders(first.parent_path())) {
      tried += fmt::format("\n  {}.txt", (folder / first.stem()).string());
    }
    throw FileError(fmt::format("none of {} images has a label file. For {}, these were tried:{}", labelled.size(),
                                first.string(), tried));
  }
  if (whole_folders) index.note_orphans(findings);
  return labelled;
}

}  // namespace berth::detect

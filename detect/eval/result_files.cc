#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include <cmath>
#include <fstream>
#include <unordered_set>

#include "berth/detect/draw.h"
#include "berth/detect/inference.h"
#include "berth/host/thread_pool.h"
#include "detect/data/pairing.h"
#include "detect/data/reader.h"
#include "detect/image/codecs.h"
#include "detect/video/video_writer.h"
#include "host/background.h"
#include "host/pending_file.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRemedy = "choose another project= or name=";

std::string json_text(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// Adds a number to each name that an earlier one has, and leaves those that are unique as they are.
void number_repeats(std::vector<std::string>& names) {
  std::unordered_set<std::string> taken(names.begin(), names.end());
  std::unordered_map<std::string, int> seen;
  for (std::string& name : names) {
    int& count = seen[name];
    if (++count == 1) continue;
    while (!taken.insert(fmt::format("{}-{}", name, count)).second) ++count;
    name = fmt::format("{}-{}", name, count);
  }
}

// The stem of the video, if `name` is that of a frame: "clip" for "clip_12".
std::optional<std::string> video_stem_of(std::string_view name) {
  const size_t last = name.find_last_not_of("0123456789");
  if (last == std::string_view::npos || last + 1 == name.size() || name[last] != '_') return {};
  return std::string(name.substr(0, last));
}

// Gives the videos stems that differ, and under which no frame has the name of an image.
void number_videos(std::vector<ResultVideo>& videos, const std::vector<std::string>& image_stems) {
  std::set<std::string> reserved;
  for (const std::string& stem : image_stems) {
    if (auto video = video_stem_of(stem)) reserved.insert(std::move(*video));
  }
  std::vector<std::string> stems(reserved.begin(), reserved.end());
  for (const ResultVideo& video : videos) stems.push_back(video.stem);
  number_repeats(stems);
  for (size_t i = 0; i < videos.size(); ++i) videos[i].stem = stems[reserved.size() + i];
}

// Without an id of its own, an image goes by its stem, as a number if it is one. Images that would share an id go by
// their paths below the folder that holds them all.
std::vector<OriginalId> image_ids(std::span<const LabelledImage> images) {
  std::vector<OriginalId> ids;
  std::unordered_map<OriginalId, int> uses;
  std::string_view top = images.empty() ? "" : folder_of(images[0].path.native());
  for (const LabelledImage& image : images) {
    const std::string stem(stem_of(image.path.native()));
    const bool is_number = !stem.empty() && stem.find_first_not_of("0123456789") == std::string::npos;
    ids.push_back(!image.id.empty() ? image.id
                  : is_number       ? stem.substr(std::min(stem.find_first_not_of('0'), stem.size() - 1))
                                    : json_text(stem));
    ++uses[ids.back()];
    top = common_folder(top, image.path.native());
  }
  std::vector<size_t> sharers;
  std::vector<std::string> paths;
  for (size_t i = 0; i < images.size(); ++i) {
    if (uses[ids[i]] == 1) continue;
    sharers.push_back(i);
    paths.push_back(images[i].path.native().substr(top.empty() ? 0 : top.size() + 1));
  }
  number_repeats(paths);
  for (size_t i = 0; i < sharers.size(); ++i) ids[sharers[i]] = json_text(paths[i]);
  return ids;
}

// Classes count from 1, and COCO's own 80 skip the ten numbers that it never used.
std::vector<OriginalId> usual_ids(const std::vector<std::string>& classes) {
  const bool is_coco = classes.size() == 80 && classes.front() == "person" && classes.back() == "toothbrush";
  const std::set<int> unused = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83};
  std::vector<OriginalId> ids;
  for (int id = 1; ids.size() < classes.size(); ++id) {
    if (!is_coco || !unused.contains(id)) ids.push_back(std::to_string(id));
  }
  return ids;
}

// A class's name as one harmless component of a path.
std::string folder_name(std::string name, int class_id) {
  constexpr size_t kMaxBytes = 200;
  std::ranges::replace_if(
      name, [](unsigned char c) { return c < ' ' || c == '/' || c == '\\'; }, '_');
  return name.empty() || name.starts_with('.') || name.size() > kMaxBytes ? fmt::format("class {}", class_id) : name;
}

// At least one pixel.
Image cut_out(const Image& image, const Box& box) {
  const int left = std::clamp(static_cast<int>(box.x0), 0, image.width() - 1);
  const int top = std::clamp(static_cast<int>(box.y0), 0, image.height() - 1);
  Image crop({std::clamp(static_cast<int>(std::ceil(box.x1)) - left, 1, image.width() - left),
              std::clamp(static_cast<int>(std::ceil(box.y1)) - top, 1, image.height() - top)});
  for (int y = 0; y < crop.height(); ++y) std::copy_n(image.at(left, top + y), 3 * crop.width(), crop.at(0, y));
  return crop;
}

// The files that were written into a folder as results: a line for each, with a CRC of its name and its bytes.
class ResultList {
 public:
  explicit ResultList(const fs::path& folder) : path_(folder / ".berth-results") {
    std::ifstream file(path_);
    for (std::string line; std::getline(file, line);) earlier_.insert(line);
  }

  bool has(const fs::path& file) const {
    if (fs::is_symlink(file)) return false;
    const bool is_video = file.extension() == ".mp4";
    return earlier_.contains(line_for(file, is_video ? sample_of(file) : read_file(file, kMaxImageFileBytes)));
  }

  // The list comes first, so that it has every file even if the process is killed.
  void write(const fs::path& file, std::string_view bytes) {
    add_line(file, bytes);
    exists(file) ? replace_file(file, bytes) : write_file(file, bytes);
  }

  void add_video(const fs::path& file) { add_line(file, sample_of(file)); }

 private:
  // A video is known by its size and its start.
  static std::string sample_of(const fs::path& file) {
    const std::string start = read_start(file, 1 << 20);
    return std::to_string(fs::file_size(file)) + start;
  }

  void add_line(const fs::path& file, std::string_view bytes) {
    if (!list_.is_open()) list_.open(path_, std::ios::app);
    if (!(list_ << line_for(file, bytes) << '\n' << std::flush)) throw file_error(path_, "written");
  }

  static std::string line_for(const fs::path& file, std::string_view bytes) {
    return fmt::format("{:016x}{:016x}", crc64(file.filename().native()), crc64(bytes));
  }

  fs::path path_;
  std::unordered_set<std::string> earlier_;
  std::ofstream list_;
};

}  // namespace

class ResultFiles::Writer {
 public:
  Writer(fs::path folder, std::span<const LabelledImage> images, std::vector<std::string> classes,
         const std::vector<OriginalId>& class_ids, const ResultFileOptions& options, std::vector<ResultVideo> videos)
      : folder_(std::move(folder)),
        images_(images),
        videos_(std::move(videos)),
        classes_(std::move(classes)),
        options_(options),
        list_(folder_) {
    for (const LabelledImage& image : images) stems_.emplace_back(stem_of(image.path.native()));
    number_repeats(stems_);
    number_videos(videos_, stems_);
    check_targets();
    // This run may have fewer frames than the one that wrote them.
    for (const fs::path& stale : frame_label_files()) fs::remove(stale);
    if (options.pictures || options.labels || options.json) make_folders(options.labels ? labels() : folder_);
    if (!options.json) return;
    const bool has_ids = std::any_of(class_ids.begin(), class_ids.end(), [](const auto& id) { return !id.empty(); });
    class_ids_ = has_ids ? class_ids : usual_ids(classes_);
    image_ids_ = image_ids(images);
    json_.emplace(json()).append("[");
  }

  fs::path picture(int64_t image) const { return folder_ / (stems_.at(image) + ".jpg"); }
  fs::path video(int64_t video) const { return folder_ / (videos_.at(video).stem + ".mp4"); }
  fs::path labels() const { return folder_ / kLabelsName; }
  fs::path json() const { return folder_ / kJsonName; }

  void add(int64_t image, std::span<const Detection> detections) {
    if (options_.labels) write_labels(stems_.at(image), images_[image].size, detections);
    if (json_) append_json(image_ids_.at(image), images_[image].path, detections);
    if (options_.pictures || options_.crops) undrawn_.push_back({image, {detections.begin(), detections.end()}});
    if (std::ssize(undrawn_) >= 2 * int64_t{num_threads()}) draw_pictures();
  }

  void add_frame(int64_t index, int64_t frame, double seconds, Image pixels, std::span<const Detection> detections) {
    const ResultVideo& source = videos_.at(index);
    const std::string stem = fmt::format("{}_{}", source.stem, frame + 1);
    if (options_.labels) write_labels(stem, pixels.size(), detections);
    if (json_) append_json(json_text(stem), source.path, detections);
    if (options_.crops) write_crops(stem, pixels, detections);
    if (!options_.pictures) return;
    if (index != drawn_index_) {
      finish_video();
      fs::remove(video(index));  // An earlier run's.
      drawn_ = std::make_unique<VideoWriter>(video(index), source.is_live);
      drawn_index_ = index;
    }
    // One frame is drawn and encoded while the next is detected.
    drawing_.finish();
    drawing_.add([this, seconds, image = std::move(pixels),
                  found = std::vector(detections.begin(), detections.end())]() mutable {
      draw_detections(image, found, classes_, options_.drawing);
      drawn_->add(std::move(image), seconds);
    });
  }

  void flush() {
    draw_pictures();
    finish_video();
  }

  void draw_pictures() {
    const auto undrawn = std::exchange(undrawn_, {});
    std::vector<std::string> encoded(undrawn.size());
    in_parallel(std::ssize(undrawn), [&](int64_t i) {
      Image drawn = read_image(images_[undrawn[i].first]);
      if (options_.crops) write_crops(stems_[undrawn[i].first], drawn, undrawn[i].second);
      if (!options_.pictures) return;
      draw_detections(drawn, undrawn[i].second, classes_, options_.drawing);
      encoded[i] = encode_jpeg(drawn);
    });
    for (size_t i = 0; i < undrawn.size() && options_.pictures; ++i) list_.write(picture(undrawn[i].first), encoded[i]);
  }

  void finish() {
    flush();
    if (!json_) return;
    json_->append("\n]\n");
    json_->commit();
    json_.reset();
  }

 private:
  fs::path label_file(const std::string& stem) const { return labels() / (stem + ".txt"); }

  void finish_video() {
    if (!drawn_) return;
    drawing_.finish();
    std::exchange(drawn_, nullptr)->finish();
    list_.add_video(video(drawn_index_));
  }

  // The files that are there already, and that a frame's labels could replace.
  std::vector<fs::path> frame_label_files() const {
    if (!options_.labels || videos_.empty() || !is_folder(labels())) return {};
    std::set<std::optional<std::string>> stems;
    for (const ResultVideo& each : videos_) stems.insert(each.stem);
    std::vector<fs::path> files;
    for (const fs::directory_entry& entry : fs::directory_iterator(labels())) {
      const fs::path& file = entry.path();
      if (file.extension() == ".txt" && stems.contains(video_stem_of(file.stem().native()))) files.push_back(file);
    }
    return files;
  }

  // Even what was once a result stays, if it is now an image that is read or that image's label file.
  void check_targets() const {
    std::set<std::string_view> image_folders;
    for (const LabelledImage& image : images_) image_folders.insert(folder_of(image.path.native()));
    bool holds_images = false;
    bool holds_labels = false;
    std::error_code missing;
    for (const std::string_view own : image_folders) {
      const std::string absolute = normal_path(fs::absolute(own.empty() ? "." : own));
      holds_images = holds_images || fs::equivalent(absolute, folder_, missing);
      for (const std::string& place : {absolute, usual_label_folder(absolute)}) {
        holds_labels = holds_labels || fs::equivalent(place, labels(), missing);
      }
    }
    const auto require_free = [&](const fs::path& target, bool is_input, std::string_view if_input) {
      if (!fs::exists(fs::symlink_status(target))) return;
      if (is_input) throw FileError(fmt::format("{} {}; {}", target.string(), if_input, kRemedy));
      if (list_.has(target)) return;
      throw FileError(fmt::format("{} would be replaced, and is no result that Berth wrote; move it, or {}",
                                  target.string(), kRemedy));
    };
    for (int64_t i = 0; i < std::ssize(images_); ++i) {
      if (options_.pictures)
        require_free(picture(i), holds_images, "lies among the source images, and would be drawn over");
      if (options_.labels)
        require_free(label_file(stems_[i]), holds_labels, "is a label file of the images, and would be replaced");
    }
    for (const fs::path& file : frame_label_files()) require_free(file, false, "");
    std::set<fs::path> sources;
    for (const ResultVideo& each : videos_) sources.insert(fs::canonical(each.path, missing));
    for (int64_t i = 0; i < std::ssize(videos_) && options_.pictures; ++i) {
      require_free(video(i), sources.contains(fs::weakly_canonical(video(i), missing)),
                   "is a source, and would be drawn over");
    }
    // Results are a list, and a data set is an object.
    if (options_.json && is_file(json()) && !trim(read_start(json(), 16)).starts_with('['))
      require_free(json(), false, "");
  }

  void write_labels(const std::string& stem, ImageSize size, std::span<const Detection> detections) {
    if (detections.empty()) {
      fs::remove(label_file(stem));  // An earlier run's.
      return;
    }
    const Box whole = size.bounds();
    std::string rows;
    for (const auto& [box, id, score] : detections) {
      rows += fmt::format("{} {:g} {:g} {:g} {:g}{}\n", id, (box.x0 + box.x1) / 2 / whole.x1,
                          (box.y0 + box.y1) / 2 / whole.y1, box.width() / whole.x1, box.height() / whole.y1,
                          options_.scores ? fmt::format(" {:g}", score) : "");
    }
    list_.write(label_file(stem), rows);
  }

  void write_crops(const std::string& stem, const Image& pixels, std::span<const Detection> detections) const {
    std::map<int, int> numbers;
    for (const auto& [box, id, score] : detections) {
      const fs::path own = folder_ / "crops" / folder_name(classes_.at(id), id);
      make_folders(own);
      fs::path path;
      while (path.empty() || fs::exists(path)) path = own / fmt::format("{}_{}.jpg", stem, ++numbers[id]);
      write_image(path, cut_out(pixels, box));
    }
  }

  void append_json(const OriginalId& image_id, const fs::path& path, std::span<const Detection> detections) {
    const std::string start = fmt::format(R"({{"image_id":{},"file_name":{})", image_id, json_text(path.filename()));
    std::string text;
    for (const auto& [box, id, score] : detections) {
      // A class that the annotations lack has no id, and any other might be that of a class that they have.
      if (class_ids_.at(id).empty()) continue;
      text += fmt::format(R"({}{},"category_id":{},"bbox":[{:.3f},{:.3f},{:.3f},{:.3f}],"score":{:.5f}}})",
                          std::exchange(json_is_empty_, false) ? "\n" : ",\n", start, class_ids_[id], box.x0, box.y0,
                          box.width(), box.height(), score);
    }
    json_->append(text);
  }

  fs::path folder_;
  std::span<const LabelledImage> images_;
  std::vector<ResultVideo> videos_;
  std::vector<std::string> classes_;
  ResultFileOptions options_;
  ResultList list_;
  std::vector<std::string> stems_;
  std::vector<OriginalId> image_ids_;
  std::vector<OriginalId> class_ids_;
  std::optional<PendingFile> json_;
  bool json_is_empty_ = true;
  std::vector<std::pair<int64_t, std::vector<Detection>>> undrawn_;
  int64_t drawn_index_ = -1;  // Of the video that `drawn_` is for.
  std::unique_ptr<VideoWriter> drawn_;
  Background drawing_;  // Last, since its job uses the others.
};

ResultFiles::ResultFiles(fs::path folder, std::span<const LabelledImage> images, std::vector<std::string> classes,
                         const std::vector<OriginalId>& class_ids, const ResultFileOptions& options,
                         std::vector<ResultVideo> videos)
    : writer_(std::make_unique<Writer>(std::move(folder), images, std::move(classes), class_ids, options,
                                       std::move(videos))) {}

ResultFiles::~ResultFiles() = default;

void ResultFiles::add(int64_t image, std::span<const Detection> detections) { writer_->add(image, detections); }

void ResultFiles::add_frame(int64_t video, int64_t frame, double seconds, Image pixels,
                            std::span<const Detection> detections) {
  writer_->add_frame(video, frame, seconds, std::move(pixels), detections);
}

void ResultFiles::flush() { writer_->flush(); }

void ResultFiles::finish() { writer_->finish(); }

fs::path ResultFiles::picture(int64_t image) const { return writer_->picture(image); }

fs::path ResultFiles::video(int64_t video) const { return writer_->video(video); }

fs::path ResultFiles::labels() const { return writer_->labels(); }

fs::path ResultFiles::json() const { return writer_->json(); }

}  // namespace berth::detect

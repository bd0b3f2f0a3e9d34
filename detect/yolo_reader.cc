// data.yaml, and the paths in it.
#include <fmt/core.h>
#include <yaml-cpp/yaml.h>

#include <charconv>
#include <map>

#include "files.h"
#include "reader.h"
#include "yolo_labels.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxYamlBytes = 4 << 20;
constexpr uint64_t kMaxListBytes = uint64_t{1} << 30;
constexpr int kMaxClasses = 100'000;
constexpr int kMaxKeypointAxis = 10'000;

fs::path find_yaml(const fs::path& data) {
  if (!is_folder(data)) return data;
  std::vector<fs::path> found;
  std::string names;
  for (const fs::directory_entry& entry : list_folder(data)) {
    const fs::path& path = entry.path();
    const std::string extension = lowercase(path.extension());
    if (extension != ".yaml" && extension != ".yml") continue;
    if (lowercase(path.stem()) == "data") return path;
    found.push_back(path);
    names += " " + path.filename().string();
  }
  if (found.size() == 1) return found[0];
  throw FileError(found.empty() ? fmt::format("{}: holds no data.yaml", data.string())
                                : fmt::format("{}: holds several YAML files; give one of{}", data.string(), names));
}

// YAML forbids tabs for indenting, and editors put them there anyway.
std::string indent_with_spaces(std::string_view text) {
  std::string spaced;
  bool indenting = true;
  for (const char c : text) {
    spaced += indenting && c == '\t' ? std::string_view("    ") : std::string_view(&c, 1);
    indenting = c == '\n' || (indenting && (c == ' ' || c == '\t'));
  }
  return spaced;
}

struct Search {
  bool found = false;
  std::vector<fs::path> tried;

  // If none was found, the path as it was written.
  const fs::path& place() const { return found ? tried.back() : tried.front(); }
  std::string listing() const {
    std::string lines;
    for (const fs::path& path : tried) lines += "\n  " + path.string();
    return lines;
  }
};

// Looks for a path that someone wrote down: as written, under each base, and then without its leading folders. Those
// are dropped if they end in ".." or in the base's own name, or if the path is `foreign`, which an absolute one always
// is. A bare "images" would then be every split at once, and is not tried.
Search search(std::string written, const std::vector<fs::path>& bases, bool foreign, bool (*accept)(const fs::path&)) {
  std::replace(written.begin(), written.end(), '\\', '/');
  foreign = foreign || written.starts_with('/') || written.starts_with('~') || written.find(":/") == 1;
  Search result;
  const auto attempt = [&](const fs::path& path) {
    fs::path place = path.lexically_normal();
    if (!place.has_filename()) place = place.parent_path();
    if (std::find(result.tried.begin(), result.tried.end(), place) != result.tried.end()) return false;
    return result.found = accept(result.tried.emplace_back(std::move(place)));
  };
  for (const fs::path& base : bases) {
    if (attempt(base / written)) return result;
  }
  const std::vector<std::string_view> parts = split_text(written, "/");
  for (size_t first = 1; first < parts.size(); ++first) {
    const std::string_view dropped = parts[first - 1];
    const std::string_view rest = std::string_view(written).substr(parts[first].data() - written.data());
    const bool bare_images = first + 1 == parts.size() && lowercase(std::string(parts[first])) == "images";
    for (const fs::path& base : bases) {
      const bool allowed = dropped == ".." || dropped == base.filename().native() || (foreign && !bare_images);
      if (allowed && attempt(base / rest)) return result;
    }
  }
  return result;
}

// One that is not found stays in the list, so that it is reported with the other images that cannot be read.
std::vector<fs::path> read_image_list(const fs::path& list, std::vector<fs::path> bases) {
  bases.insert(bases.begin(), list.parent_path());
  const std::string text = read_text(list, kMaxListBytes);
  std::vector<fs::path> images;
  bool found_any = false;
  std::string first_tried;
  for (std::string_view line : split_text(text, "\n")) {
    const size_t begin = line.find_first_not_of(" \t");
    if (begin == std::string_view::npos) continue;
    line = line.substr(begin, line.find_last_not_of(" \t") + 1 - begin);
    const Search image = search(std::string(line), bases, true, is_file);
    found_any = found_any || image.found;
    if (images.empty()) first_tried = image.listing();
    images.push_back(image.place());
  }
  if (!images.empty() && !found_any) {
    throw SplitNotFound(fmt::format("{}: none of its {} images was found. For the first, these were tried:{}",
                                    list.string(), images.size(), first_tried));
  }
  return images;
}

YAML::Node load_yaml(const fs::path& path) {
  const std::string text = read_text(path, kMaxYamlBytes);
  try {
    return YAML::Load(indent_with_spaces(text));
  } catch (const YAML::Exception& error) {
    const bool odd_spaces = text.find('\t') != std::string::npos || text.find("\u00A0") != std::string::npos;
    throw FileError(fmt::format("{}:{}: is not valid YAML: {}{}", path.string(), error.mark.line + 1, error.msg,
                                odd_spaces ? ". It has tabs or no-break spaces; use plain spaces" : ""));
  }
}

class YoloReader : public DatasetReader {
 public:
  explicit YoloReader(const fs::path& yaml) {
    const YAML::Node root = load_yaml(yaml);
    source_ = fs::canonical(fs::absolute(yaml).parent_path()) / yaml.filename();
    if (!root.IsMap())
      throw FileError(source_.string() + ": is not a data.yaml, with keys such as train, val and names");
    for (const auto& entry : root) {
      std::string key = entry.first.Scalar();
      if (key == "valid" || key == "validation") key = "val";
      if (!entry.second.IsNull() && !keys_.emplace(key, entry.second).second)
        fail(entry.first, key + " is given twice");
    }
    read_classes();
    read_keypoint_shape();
    read_root();
  }

  const fs::path& source() const override { return source_; }
  const std::vector<std::string>& classes() const override { return classes_; }
  bool names(Split split) const override { return !entries(split).empty(); }

  std::vector<RawImage> read(Split split, std::vector<Finding>& findings) const override {
    if (!names(split)) {
      throw FileError(fmt::format("{0}: has no {1} split; add a line such as \"{1}: images/{1}\"", source_.string(),
                                  to_string(split)));
    }
    std::vector<fs::path> images;
    bool whole_folders = true;
    for (const YAML::Node& entry : entries(split)) {
      const fs::path place = locate(entry, split);
      const bool folder = is_folder(place);
      if (!folder && lowercase(place.extension()) != ".txt") {
        fail(entry, fmt::format("{} is neither a folder nor a .txt list of images", place.string()));
      }
      whole_folders = whole_folders && folder;
      std::vector<fs::path> listed = folder ? list_images(place) : read_image_list(place, bases_);
      if (listed.empty()) throw SplitNotFound(at(entry, fmt::format("there is no image in {}", place.string())));
      images.insert(images.end(), std::make_move_iterator(listed.begin()), std::make_move_iterator(listed.end()));
    }
    return read_yolo_labels(std::move(images), keypoint_values_, whole_folders, findings);
  }

 private:
  std::string at(const YAML::Node& node, std::string_view problem) const {
    return fmt::format("{}:{}: {}", source_.string(), node.Mark().line + 1, problem);
  }
  [[noreturn]] void fail(const YAML::Node& node, std::string_view problem) const { throw FileError(at(node, problem)); }

  const YAML::Node* find(std::string_view key) const {
    const auto found = keys_.find(key);
    return found == keys_.end() ? nullptr : &found->second;
  }

  const std::string& text_of(const YAML::Node& node, std::string_view what) const {
    if (!node.IsScalar()) fail(node, fmt::format("{} is not plain text; put it in quotes", what));
    return node.Scalar();
  }

  int number_of(const YAML::Node& node, std::string_view what, int low, int high) const {
    const std::string& text = node.Scalar();
    int value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || value < low || value > high) {
      fail(node, fmt::format("{} is \"{:.40}\", expected a whole number from {} to {}", what, text, low, high));
    }
    return value;
  }

  void read_classes() {
    const YAML::Node* names = find("names");
    const YAML::Node* nc = find("nc");
    if (names == nullptr && nc == nullptr) throw FileError(source_.string() + ": has neither names nor nc");
    const int count = nc != nullptr ? number_of(*nc, "nc", 1, kMaxClasses) : 0;
    if (names == nullptr) {
      for (int id = 0; id < count; ++id) classes_.push_back(fmt::format("class_{}", id));
      return;
    }
    if (names->size() == 0 || names->size() > kMaxClasses) {
      fail(*names, fmt::format("names should be a list or map of 1 to {} classes, such as [cat, dog]", kMaxClasses));
    }
    std::map<int, std::string> by_id;
    for (const auto& entry : *names) {
      const int id = names->IsMap() ? number_of(entry.first, "a class id", 0, kMaxClasses) : std::ssize(by_id);
      const YAML::Node name = names->IsMap() ? entry.second : YAML::Node(entry);
      const YAML::Node& where = names->IsMap() ? entry.first : name;
      if (!name.IsScalar())
        fail(where, fmt::format("class {} needs a name; put an odd one, such as null, in quotes", id));
      if (!by_id.emplace(id, name.Scalar()).second) fail(where, fmt::format("class {} is given twice", id));
    }
    for (auto& [id, name] : by_id) {
      if (id != std::ssize(classes_)) {
        fail(*names, fmt::format("names has no class {}; ids count from 0, without gaps", classes_.size()));
      }
      classes_.push_back(std::move(name));
    }
    if (nc != nullptr && count != std::ssize(classes_)) {
      fail(*nc, fmt::format("nc is {}, but names has {} classes", count, classes_.size()));
    }
  }

  void read_keypoint_shape() {
    const YAML::Node* shape = find("kpt_shape");
    if (shape == nullptr) return;
    if (!shape->IsSequence() || shape->size() != 2) fail(*shape, "kpt_shape should be two numbers, such as [17, 3]");
    keypoint_values_ = 1;
    for (const auto& size : *shape) keypoint_values_ *= number_of(size, "a size in kpt_shape", 1, kMaxKeypointAxis);
  }

  // The file's own folder stays a base, since `path` often names that very folder as it was on another machine.
  void read_root() {
    bases_ = {source_.parent_path()};
    const YAML::Node* path = find("path");
    if (path == nullptr) return;
    bases_.insert(bases_.begin(), search(text_of(*path, "path"), bases_, false, is_folder).place());
  }

  std::vector<YAML::Node> entries(Split split) const {
    const YAML::Node* node = find(to_string(split));
    if (node == nullptr || (node->IsScalar() && node->Scalar().empty())) return {};
    if (node->IsSequence()) return {node->begin(), node->end()};
    return {*node};
  }

  fs::path locate(const YAML::Node& entry, Split split) const {
    const Search images = search(text_of(entry, to_string(split)), bases_, false,
                                 [](const fs::path& place) { return is_folder(place) || is_file(place); });
    if (images.found) return images.place();
    throw SplitNotFound(
        at(entry, fmt::format("the {} split was not found. These were tried:{}", to_string(split), images.listing())));
  }

  fs::path source_;
  std::map<std::string, YAML::Node, std::less<>> keys_;  // The top-level keys that have a value.
  std::vector<std::string> classes_;
  int keypoint_values_ = 0;
  std::vector<fs::path> bases_;
};

}  // namespace

std::unique_ptr<DatasetReader> open_yolo(const fs::path& data) { return std::make_unique<YoloReader>(find_yaml(data)); }

}  // namespace berth::detect

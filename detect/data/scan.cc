#include "detect/data/scan.h"

#include <fmt/core.h>
#include <sys/stat.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

#include "berth/host/thread_pool.h"
#include "detect/data/listing.h"
#include "detect/image/codecs.h"
#include "host/cache_folder.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kImagesPerThreadBetweenReports = 128;

// What one image was found to be, under a key that changes with it.
struct Entry {
  uint64_t key = 0;
  ImageFacts facts;

  bool operator<(const Entry& other) const { return key < other.key; }
};
static_assert(std::has_unique_object_representations_v<Entry>);

uint64_t key_of(const LabelledImage& image) {
  if (image.embedded) return image.checksum;
  struct stat file {};
  stat(image.path.c_str(), &file);
  const int64_t stamps[] = {file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec, file.st_ctim.tv_sec,
                            file.st_ctim.tv_nsec};
  return crc64(std::string(reinterpret_cast<const char*>(stamps), sizeof(stamps)) + image.path.native());
}

// The images of one split that decoded last time. The file is a heading, the sorted entries and their CRC. It only
// saves time, so one that is torn, or cannot be read or written, is done without.
class ScanCache {
 public:
  ScanCache() = default;

  explicit ScanCache(const LabelledImage& first_image) {
    const fs::path folder = cache_folder();
    if (folder.empty()) return;
    path_ = folder / fmt::format("{:016x}.scan", crc64(first_image.path.native()));
    try {
      load(read_file(path_, kMaxBytes));
    } catch (const FileError&) {
    }
  }

  const ImageFacts* find(uint64_t key) const {
    const auto found = std::lower_bound(entries_.begin(), entries_.end(), Entry{key});
    return found != entries_.end() && found->key == key ? &found->facts : nullptr;
  }

  // Does nothing unless there is something new, and enough that a scan is felt.
  void save(std::vector<Entry> entries) const {
    int64_t pixels = 0;
    for (const Entry& entry : entries) pixels += entry.facts.size.pixels();
    if (path_.empty() || (entries.size() < kFewestImages && pixels < kFewestPixels)) return;
    std::erase_if(entries, [](const Entry& entry) { return entry.facts.size.width == 0; });
    if (std::all_of(entries.begin(), entries.end(), [&](const Entry& entry) { return find(entry.key); })) return;
    std::sort(entries.begin(), entries.end());
    const std::string_view body(reinterpret_cast<const char*>(entries.data()), entries.size() * sizeof(Entry));
    try {
      make_folders(path_.parent_path());
      write_file(path_, std::string(kHeading).append(body).append(trailer(body)));
    } catch (const FileError&) {
    }
  }

 private:
  static constexpr std::string_view kHeading = "berth scan, version 1\n";
  static constexpr size_t kTrailerBytes = 16;
  static constexpr uint64_t kMaxBytes = uint64_t{4} << 30;
  static constexpr size_t kFewestImages = 2000;
  static constexpr int64_t kFewestPixels = 500'000'000;

  static std::string trailer(std::string_view body) { return fmt::format("{:016x}", crc64(body)); }

  void load(std::string_view bytes) {
    if (!bytes.starts_with(kHeading) || bytes.size() < kHeading.size() + sizeof(Entry) + kTrailerBytes) return;
    const std::string_view body = bytes.substr(kHeading.size(), bytes.size() - kHeading.size() - kTrailerBytes);
    if (!bytes.ends_with(trailer(body))) return;
    entries_.resize(body.size() / sizeof(Entry));
    std::memcpy(entries_.data(), body.data(), entries_.size() * sizeof(Entry));
  }

  fs::path path_;
  std::vector<Entry> entries_;
};

// Decodes the same bytes once, however many copies and links a data set has of them. Thread-safe.
class Decoder {
 public:
  ImageFacts facts_of(const LabelledImage& image) {
    if (const auto known = image.embedded ? find(image.checksum) : std::nullopt) return *known;
    const std::string bytes = read_encoded(image);
    const uint64_t checksum = crc64(bytes);
    if (const auto known = find(checksum)) return *known;
    const DecodedImage decoded = decode_image(bytes, {1, 1}, image.path);
    const ImageFacts facts{checksum, decoded.size, decoded.orientation};
    const std::lock_guard lock(mutex_);
    return known_[checksum] = facts;
  }

 private:
  std::optional<ImageFacts> find(uint64_t checksum) {
    const std::lock_guard lock(mutex_);
    const auto found = known_.find(checksum);
    return found == known_.end() ? std::nullopt : std::optional(found->second);
  }

  std::mutex mutex_;
  std::unordered_map<uint64_t, ImageFacts> known_;
};

}  // namespace

std::vector<ImageFacts> scan_images(const std::vector<RawImage>& images, const ScanOptions& options,
                                    Findings& findings) {
  const ScanCache cache = options.cache ? ScanCache(images.front().image) : ScanCache();
  Decoder decoder;
  std::vector<Entry> entries(images.size());
  const int64_t count = std::ssize(images);
  int64_t failures = 0;
  for (int64_t first = 0; first < count;) {
    std::vector<std::string> errors(std::min(count - first, kImagesPerThreadBetweenReports * num_threads()));
    in_parallel(std::ssize(errors), [&](int64_t i) {
      const RawImage& raw = images[first + i];
      Entry& entry = entries[first + i];
      entry.key = key_of(raw.image);
      try {
        const ImageFacts* cached = cache.find(entry.key);
        entry.facts = cached != nullptr ? *cached : decoder.facts_of(raw.image);
      } catch (const FileError& error) {
        errors[i] = raw.image.embedded ? fmt::format("{}: {}", raw.origin, error.what()) : error.what();
      }
    });
    for (const std::string& error : errors) {
      if (error.empty()) continue;
      if (++failures == count) {
        throw FileError(count == 1 ? error
                                   : fmt::format("none of {} images can be read. The last is {}", count, error));
      }
      findings.note(kUnreadableImage, error);
    }
    first += std::ssize(errors);
    if (options.on_progress) options.on_progress(first);
  }

  std::vector<ImageFacts> facts;
  facts.reserve(entries.size());
  for (const Entry& entry : entries) facts.push_back(entry.facts);
  cache.save(std::move(entries));
  return facts;
}

}  // namespace berth::detect

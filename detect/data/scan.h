// Checking that images decode, with the decoder that trains on them.
#pragma once

#include "detect/data/reader.h"

namespace berth::detect {

inline constexpr FindingKind kUnreadableImage{"unreadable_image", "images that cannot be read, skipped"};

// What only an image's bytes can tell.
struct ImageFacts {
  uint64_t checksum = 0;
  ImageSize size;  // Upright. 0 by 0 if the image cannot be read.
  int64_t orientation = 1;
};

struct ScanOptions {
  bool cache = false;
  std::function<void(int64_t done)> on_progress;
};

// Decodes each image, as small as its format allows, and counts those that fail. Throws if all do.
std::vector<ImageFacts> scan_images(const std::vector<RawImage>& images, const ScanOptions& options,
                                    Findings& findings);

}  // namespace berth::detect

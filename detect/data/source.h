// The images and videos that prediction is given.
#pragma once

#include "berth/detect/dataset.h"
#include "detect/video/video_input.h"

namespace berth::detect {

struct Sources {
  std::vector<LabelledImage> images;  // They decode.
  std::vector<VideoInput> videos;
  std::vector<size_t> images_before;  // For each video.
  std::vector<Finding> findings;
};

// The sources are those of PredictionStream. Throws FileError if one is missing or empty, or if nothing decodes.
Sources list_sources(const std::vector<std::string>& sources);

}  // namespace berth::detect

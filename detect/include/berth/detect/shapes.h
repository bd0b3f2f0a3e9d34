#pragma once

#include <cstdint>
#include <filesystem>

namespace berth::detect {

struct ShapesOptions {
  int imgsz = 160;
  int train_images = 256;
  int val_images = 64;
  int max_shapes = 4;  // In one image.
  uint64_t seed = 0;
};

// Generates a data set of circles, squares and triangles in random colours, in the YOLO layout, and returns the path of
// its data.yaml. Throws FileError if `folder` already holds anything.
std::filesystem::path write_shapes_dataset(const std::filesystem::path& folder, const ShapesOptions& options = {});

}  // namespace berth::detect

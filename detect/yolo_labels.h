#pragma once

#include "reader.h"

namespace berth::detect {

// Finds and parses each image's label file. A row has `keypoint_values` numbers after its box, if that is not 0.
// `whole_folders` says that every label file beside theirs should have an image too.
std::vector<RawImage> read_yolo_labels(std::vector<std::filesystem::path> images, int keypoint_values,
                                       bool whole_folders, std::vector<Finding>& findings);

}  // namespace berth::detect

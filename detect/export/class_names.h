#pragma once

#include "berth/detect/detector.h"

namespace berth::detect {

// The name of each class, or its number if the model has no names. Throws InvalidArgument unless they are as many as
// the detector's classes, and UTF-8.
std::vector<std::string> exported_class_names(const Model& model);

}  // namespace berth::detect

#pragma once

#include "berth/detect/validation.h"

namespace berth::detect {

// Fills in the confusion matrix, the examples, the worst images and the detections without a label, all at the best
// threshold of `validation.scores`. `found` has the detections of each of `images`.
void find_mistakes(Validation& validation, std::span<const std::vector<Detection>> found,
                   std::span<const LabelledImage> images);

}  // namespace berth::detect

// The report's sections that show where a detector goes wrong. Boxes are SVG over the pixels, so they stay sharp and
// visible at any size, and their names are tooltips that hide no object.
#pragma once

#include "berth/detect/report.h"

namespace berth::detect {

// What these sections add to the page's style sheet.
std::string_view mistakes_style();

// Each is empty if there is nothing to show.
std::string worst_images_section(const ReportContents& contents);
std::string unlabelled_section(const ReportContents& contents);

}  // namespace berth::detect

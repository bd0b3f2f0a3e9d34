// How the commands show what they found in a data set, and how a detector did on it.
#pragma once

#include "berth/detect/dataset.h"
#include "berth/detect/metrics.h"
#include "cli/command.h"

namespace berth::cli {

// A name's width in a terminal's columns, up to 40.
size_t width_of(const std::string& name);

// A callback that shows how the check of a split's images is going, and erases that when it is over.
std::function<void(detect::Split, int64_t, int64_t)> show_scan();
void announce_findings(const std::vector<detect::Finding>& findings);
nlohmann::ordered_json findings_json(const std::vector<detect::Finding>& findings);

Report report_scores(const detect::Scores& scores, const std::vector<std::string>& classes);

// Says where the report.html of `folder` is.
void mention_report(const std::filesystem::path& folder, Report& report);

}  // namespace berth::cli

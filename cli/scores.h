// How the commands show what they found in a data set, and how a detector did on it.
#pragma once

#include "berth/detect/dataset.h"
#include "berth/detect/metrics.h"
#include "command.h"

namespace berth::cli {

void announce_findings(const std::vector<detect::Finding>& findings);

Report report_scores(const detect::Scores& scores, const std::vector<std::string>& classes);

}  // namespace berth::cli

#include "scores.h"

#include "progress.h"

namespace berth::cli {
namespace {

std::string row(std::string_view name, const detect::Score& score) {
  return fmt::format("{:<16} {:>7} {:>8} {:>10.3f} {:>7.3f} {:>7.3f} {:>9.3f}\n", printable(name), score.images,
                     score.boxes, score.precision, score.recall, score.map50, score.map50_95);
}

nlohmann::ordered_json fields(const detect::Score& score) {
  return {{"map50", score.map50},   {"map50_95", score.map50_95}, {"precision", score.precision},
          {"recall", score.recall}, {"images", score.images},     {"boxes", score.boxes}};
}

}  // namespace

void announce_findings(const std::vector<detect::Finding>& findings) {
  for (const detect::Finding& finding : findings) fmt::print(stderr, "found      {}\n", printable(to_string(finding)));
}

Report report_scores(const detect::Scores& scores, const std::vector<std::string>& classes) {
  Report report{"class             images    boxes  precision  recall   mAP50  mAP50-95\n" + row("all", scores.all),
                fields(scores.all)};
  auto& listed = report.json["classes"] = nlohmann::ordered_json::array();
  for (size_t i = 0; i < classes.size(); ++i) {
    if (scores.classes[i].boxes == 0) continue;
    report.text += row(classes[i], scores.classes[i]);
    listed.push_back({{"id", i}, {"name", classes[i]}});
    listed.back().update(fields(scores.classes[i]));
  }
  return report;
}

}  // namespace berth::cli

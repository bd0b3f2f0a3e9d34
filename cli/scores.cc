#include "cli/scores.h"

#include "cli/frontend.h"
#include "cli/progress.h"

namespace berth::cli {
namespace {

constexpr size_t kWidestName = 40;

// In a terminal's columns, as far as kWidestName.
size_t width_of(const std::string& name) {
  return kWidestName - (fmt::formatted_size("{:<{}}", name, kWidestName) - name.size());
}

std::string row(std::string_view name, size_t width, const detect::Score& score) {
  return fmt::format("{:<{}} {:>7} {:>8} {:>10.3f} {:>7.3f} {:>7.3f} {:>9.3f}\n", printable(name), width, score.images,
                     score.boxes, score.precision, score.recall, score.map50, score.map50_95);
}

nlohmann::ordered_json fields(const detect::Score& score) {
  return {{"map50", score.map50},   {"map50_95", score.map50_95}, {"precision", score.precision},
          {"recall", score.recall}, {"images", score.images},     {"boxes", score.boxes}};
}

}  // namespace

std::function<void(detect::Split, int64_t, int64_t)> show_scan() {
  return [line = std::shared_ptr<Progress>()](detect::Split split, int64_t done, int64_t total) mutable {
    frontend().end_if_interrupted();
    if (done >= total) return line.reset();
    if (!line) line = std::make_shared<Progress>();
    line->update(fmt::format("checking {} images {}/{}", to_string(split), done, total),
                 static_cast<double>(done) / static_cast<double>(total));
  };
}

void announce_findings(const std::vector<detect::Finding>& findings) {
  for (const detect::Finding& finding : findings) print_message("found      {}\n", printable(to_string(finding)));
}

nlohmann::ordered_json findings_json(const std::vector<detect::Finding>& findings) {
  auto listed = nlohmann::ordered_json::array();
  for (const auto& [kind, summary, count, examples] : findings) {
    listed.push_back({{"kind", kind}, {"summary", summary}, {"count", count}, {"examples", examples}});
  }
  return listed;
}

Report report_scores(const detect::Scores& scores, const std::vector<std::string>& classes) {
  size_t width = 16;
  for (const std::string& name : classes) width = std::max(width, width_of(printable(name)));
  Report report{fmt::format("{:<{}}  images    boxes  precision  recall   mAP50  mAP50-95\n", "class", width) +
                    row("all", width, scores.all),
                fields(scores.all)};
  auto& listed = report.json["classes"] = nlohmann::ordered_json::array();
  for (size_t i = 0; i < classes.size(); ++i) {
    if (scores.classes[i].boxes == 0) continue;
    report.text += row(classes[i], width, scores.classes[i]);
    listed.push_back({{"id", i}, {"name", classes[i]}});
    listed.back().update(fields(scores.classes[i]));
  }
  return report;
}

void mention_report(const std::filesystem::path& folder, Report& report) {
  const std::string path = folder / "report.html";
  report.text += fmt::format("The report is {}\n", path);
  report.json["report"] = path;
}

}  // namespace berth::cli

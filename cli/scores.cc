#include "cli/scores.h"

#include "cli/frontend.h"
#include "cli/progress.h"

namespace berth::cli {
namespace {

constexpr size_t kWidestName = 40;

std::string row(std::string_view name, size_t width, const detect::Score& score) {
  return fmt::format("{:<{}} {:>7} {:>8} {:>10.3f} {:>7.3f} {:>7.3f} {:>7.3f} {:>9.3f} {:>10.3f}\n", printable(name),
                     width, score.images, score.boxes, score.precision, score.recall, score.map50, score.map75,
                     score.map50_95, score.best_conf);
}

// A size that no box has is null.
nlohmann::ordered_json fields(const detect::Score& score) {
  nlohmann::ordered_json json{{"map50", score.map50},         {"map75", score.map75},     {"map50_95", score.map50_95},
                              {"precision", score.precision}, {"recall", score.recall},   {"f1", score.f1},
                              {"best_conf", score.best_conf}, {"best_f1", score.best_f1}, {"images", score.images},
                              {"boxes", score.boxes}};
  for (size_t size = 0; size < detect::kObjectSizes.size(); ++size) {
    nlohmann::ordered_json& value = json[fmt::format("map_{}", detect::kObjectSizes[size])];
    if (!std::isnan(score.map_by_size[size])) value = score.map_by_size[size];
  }
  return json;
}

// The lines below the table.
std::string conclusions(const detect::Scores& scores) {
  const detect::Score& all = scores.all;
  std::string text = "mAP50-95 by size:";
  for (size_t size = 0; size < detect::kObjectSizes.size(); ++size) {
    const double map = all.map_by_size[size];
    text += fmt::format("{} {} {}", size == 0 ? "" : ",", detect::kObjectSizes[size],
                        std::isnan(map) ? "none" : fmt::format("{:.3f}", map));
  }
  text += fmt::format(". Validation took {:.1f} ms for an image\n", 1000 * scores.seconds_per_image);
  if (all.best_f1 == 0) return text + "No detection is right, so no threshold is best\n";
  return text + fmt::format("conf={:.3f} gives the best mean F1, {:.3f}. Precision and recall are at that threshold\n",
                            all.best_conf, all.best_f1);
}

}  // namespace

size_t width_of(const std::string& name) {
  return kWidestName - (fmt::formatted_size("{:<{}}", name, kWidestName) - name.size());
}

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
  size_t width = 12;
  for (const std::string& name : classes) width = std::max(width, width_of(printable(name)));
  Report report{
      fmt::format("{:<{}}  images    boxes  precision  recall   mAP50   mAP75  mAP50-95  best_conf\n", "class", width) +
          row("all", width, scores.all),
      fields(scores.all)};
  report.json["ms_per_image"] = 1000 * scores.seconds_per_image;
  auto& listed = report.json["classes"] = nlohmann::ordered_json::array();
  for (size_t i = 0; i < classes.size(); ++i) {
    if (scores.classes[i].boxes == 0) continue;
    report.text += row(classes[i], width, scores.classes[i]);
    listed.push_back({{"id", i}, {"name", classes[i]}});
    listed.back().update(fields(scores.classes[i]));
  }
  report.text += conclusions(scores);
  return report;
}

void mention_report(const std::filesystem::path& folder, Report& report) {
  const std::string path = folder / "report.html";
  report.text += fmt::format("The report is {}\n", path);
  report.json["report"] = path;
}

}  // namespace berth::cli

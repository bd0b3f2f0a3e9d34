#include "berth/detect/report.h"

#include <fmt/core.h>

#include "berth/host/error.h"
#include "detect/data/listing.h"
#include "detect/report/charts.h"
#include "detect/report/mistakes.h"
#include "detect/report/pictures.h"
#include "host/pending_file.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxTableRows = 5000;
constexpr size_t kMaxFaintCurves = 100;
constexpr size_t kMaxMistakes = 15;

constexpr std::string_view kStyle = R"(
.list{max-height:460px;overflow:auto;font-size:13px;flex:1 1 540px}.list table{width:100%}
.list th{position:sticky;top:0;background:#f1f4f8;white-space:nowrap}.list td{border-bottom:1px solid #e8ebf0}
.light{fill:#fff}.dark{fill:#000}.ground{fill:none;stroke:#e2e6ec}
.small{width:64px;height:20px;background:#f1f4f8;fill:#0072b2;vertical-align:middle}
)";

std::string picture(const fs::path& path, std::string_view title, std::string_view note) {
  if (!is_file(path)) return {};
  return fmt::format(R"(<h2>{0}</h2><p>{1}</p><img alt="{0}" src="{2}">)", title, note,
                     jpeg_url(read_file(path, kMaxImageFileBytes)));
}

std::string score_text(double score) { return std::isnan(score) ? "-" : fmt::format("{:.3f}", score); }

std::string summary(const ReportContents& contents) {
  const Scores& scores = contents.validation.scores;
  const Score& all = scores.all;
  ReportContents::Facts figures = {{"mAP50-95", score_text(all.map50_95)},
                                   {"mAP50", score_text(all.map50)},
                                   {"mAP75", score_text(all.map75)},
                                   {"Threshold", score_text(all.best_conf)},
                                   {"Precision", score_text(all.precision)},
                                   {"Recall", score_text(all.recall)},
                                   {"F1", score_text(all.f1)}};
  if (contents.best_epoch > 0) {
    figures.emplace_back("Best epoch",
                         fmt::format("{} of {}", contents.best_epoch, contents.history.back().progress.epoch));
  }
  const std::string threshold = fmt::format(
      "<p>{} Precision, recall, F1, the confusion matrix and the pictures are all of the detections above it, matched "
      "with labels at an IoU of {}. mAP needs no threshold.</p>",
      all.best_f1 > 0 ? fmt::format("Predict with <b>conf={:.3f}</b>, which gives the best mean F1.", all.best_conf)
                      : fmt::format("No detection is right, so the threshold is conf={:.3f}.", all.best_conf),
      Match::kIou);
  const auto of_size = [&all](size_t size) {
    return std::isnan(all.map_by_size[size]) ? "no labels" : score_text(all.map_by_size[size]);
  };
  ReportContents::Facts facts = {
      {"mAP50-95 by size", fmt::format("small (up to 32×32 pixels): {}; medium (up to 96×96): {}; large: {}",
                                       of_size(0), of_size(1), of_size(2))},
      {"Time for an image", fmt::format("{:.1f} ms in validation, from reading the file to matching the boxes",
                                        1000 * scores.seconds_per_image)}};
  facts.insert(facts.begin(), contents.facts.begin(), contents.facts.end());
  return html_tiles(figures) + threshold + html_facts(facts);
}

std::string findings(const ReportContents& contents) {
  if (contents.findings.empty()) return {};
  std::string html = "<h2>Findings in the data set</h2><ul>";
  for (const Finding& finding : contents.findings) html += fmt::format("<li>{}</li>", name_html(to_string(finding)));
  return html + "</ul>";
}

std::string curves(const ReportContents& contents) {
  if (contents.history.empty()) return {};
  using Measure = std::pair<const char*, std::function<double(const EpochResult&)>>;
  const auto chart = [&contents](const std::string& title, std::initializer_list<Measure> measures) {
    LineChart result{.title = title, .x_name = "epoch", .marked_x = static_cast<double>(contents.best_epoch)};
    for (const auto& [name, measure] : measures) {
      Series& series = result.series.emplace_back(Series{name, kColours[result.series.size()]});
      for (const EpochResult& epoch : contents.history)
        series.points.emplace_back(epoch.progress.epoch, measure(epoch));
    }
    return result;
  };

  std::string html =
      R"(<h2>Epoch by epoch</h2><p>The dashed line is the best epoch. Validation is of the weights' )"
      R"(moving average, and a loss of it that is off the scale is drawn at the top.</p><div class="row">)";
  for (size_t i = 0; i < contents.loss_names.size(); ++i) {
    LineChart losses = chart(contents.loss_names[i] + " loss",
                             {{"train", [i](const EpochResult& epoch) { return epoch.progress.losses.at(i); }},
                              {"val", [i](const EpochResult& epoch) { return epoch.val_losses.at(i); }}});
    // An early validation loss can be a thousand times the rest.
    losses.ceiling = 0;
    for (const auto& point : losses.series[0].points) losses.ceiling = std::max(losses.ceiling, 2 * point.second);
    html += draw_chart(losses);
  }
  html += R"(</div><div class="row">)";
  html += draw_chart(chart("Mean average precision",
                           {{"mAP50", [](const EpochResult& epoch) { return epoch.scores.all.map50; }},
                            {"mAP50-95", [](const EpochResult& epoch) { return epoch.scores.all.map50_95; }}}));
  html += draw_chart(chart("At each epoch's best threshold",
                           {{"precision", [](const EpochResult& epoch) { return epoch.scores.all.precision; }},
                            {"recall", [](const EpochResult& epoch) { return epoch.scores.all.recall; }}}));
  html += draw_chart(chart("Learning rate", {{"weights", [](const EpochResult& epoch) { return epoch.rates[0]; }}}));
  return html + "</div>";
}

// The classes that have boxes. If there are more than colours, the weakest come first.
std::vector<size_t> scored_classes(const Scores& scores) {
  std::vector<size_t> ids;
  for (size_t id = 0; id < scores.classes.size(); ++id) {
    if (scores.classes[id].boxes > 0) ids.push_back(id);
  }
  if (ids.size() > std::size(kColours)) {
    std::ranges::stable_sort(ids, {}, [&scores](size_t id) { return scores.classes[id].map50_95; });
  }
  return ids;
}

// Adds one of a Score's curves, for these classes and for their mean.
void add_curves(LineChart& chart, std::vector<float> Score::*curve, std::span<const size_t> ids,
                const ReportContents& contents) {
  const auto add = [&](const std::string& name, std::string_view colour, const Score& score) {
    const std::vector<float>& values = score.*curve;
    Series& series = chart.series.emplace_back(Series{name, colour});
    for (size_t step = 0; step < values.size(); ++step) {
      series.points.emplace_back(static_cast<double>(step) / static_cast<double>(values.size() - 1), values[step]);
    }
  };
  const Scores& scores = contents.validation.scores;
  const bool is_faint = ids.size() > std::size(kColours);
  for (const int64_t rank : spread_over(std::ssize(ids), kMaxFaintCurves)) {
    const Score& score = scores.classes[ids[rank]];
    if (ids.size() == 1 || (score.*curve).empty()) continue;
    add(is_faint ? "" : contents.classes[ids[rank]], kColours[is_faint ? 4 : rank], score);
  }
  add(ids.size() == 1 ? contents.classes[ids[0]] : "all classes", "#1c2430", scores.all);
}

std::string by_threshold(const ReportContents& contents) {
  const std::vector<size_t> ids = scored_classes(contents.validation.scores);
  if (ids.empty()) return {};
  const double conf = contents.validation.scores.all.best_conf;
  std::string charts;
  std::string legend;
  for (const auto& [title, curve] : {std::pair{"F1", &Score::f1_by_conf},
                                     {"Precision", &Score::precision_by_conf},
                                     {"Recall", &Score::recall_by_conf},
                                     {"Precision against recall", &Score::curve}}) {
    const bool by_conf = curve != &Score::curve;
    LineChart chart{.title = title,
                    .x_name = by_conf ? "conf" : "recall",
                    .unit_square = true,
                    .is_large = true,
                    .marked_x = by_conf ? conf : 0,
                    .has_legend = false};
    add_curves(chart, curve, ids, contents);
    charts += draw_chart(chart);
    if (!legend.empty()) continue;
    for (const Series& series : chart.series) legend += series.name.empty() ? "" : legend_entry(series);
  }
  return fmt::format(
      "<h2>Choosing the threshold</h2><p>The dashed line is conf={:.3f}. A higher threshold gives fewer false "
      "detections and more misses. Validation counts every class of a box that passes it, while prediction keeps only "
      R"(a box's best class.{}</p><div class="row">{}</div><p class="legend">{}</p>)",
      conf, ids.size() > std::size(kColours) ? " Faint lines are single classes." : "", charts, legend);
}

std::string by_class(const ReportContents& contents) {
  const Scores& scores = contents.validation.scores;
  const std::vector<size_t> ids = scored_classes(scores);
  std::string notes = fmt::format(
      "Precision, recall and F1 are at conf={:.3f}. “Own conf” is the threshold that is best for the class alone, and "
      "“Own F1” is its F1 there.",
      scores.all.best_conf);
  if (ids.size() < contents.classes.size()) {
    notes += fmt::format(" {} of the {} classes have no labels here, and so no score.",
                         contents.classes.size() - ids.size(), contents.classes.size());
  }
  if (ids.size() > std::size(kColours)) {
    notes += fmt::format(" The table has {} classes, the weakest first.", std::min(ids.size(), kMaxTableRows));
  }
  std::string rows;
  for (const size_t id : std::span(ids).first(std::min(ids.size(), kMaxTableRows))) {
    const Score& s = scores.classes[id];
    rows += fmt::format("<tr><td>{}</td><td>{}</td>", name_html(contents.classes[id]), s.boxes);
    for (const double value : {s.precision, s.recall, s.f1, s.best_conf, s.best_f1, s.map50, s.map75, s.map50_95,
                               s.map_by_size[0], s.map_by_size[1], s.map_by_size[2]}) {
      rows += fmt::format("<td>{}</td>", score_text(value));
    }
    rows += fmt::format("<td>{}</td></tr>\n", draw_small_curve(s.curve));
  }
  return fmt::format(R"(<h2>Scores by class</h2><p>{}</p><div class="list"><table>)"
                     "<tr><th>Class</th><th>Boxes</th><th>Precision</th><th>Recall</th><th>F1</th><th>Own conf</th>"
                     "<th>Own F1</th><th>mAP50</th><th>mAP75</th><th>mAP50-95</th><th>Small</th><th>Medium</th>"
                     R"(<th>Large</th><th>Curve</th></tr>{}</table></div>)",
                     notes, rows);
}

std::string confusion(const ReportContents& contents) {
  const ConfusionMatrix& matrix = contents.validation.confusion;
  std::vector<std::pair<std::pair<int32_t, int32_t>, int64_t>> mistakes(matrix.counts.begin(), matrix.counts.end());
  std::erase_if(mistakes, [](const auto& cell) { return cell.first.first == cell.first.second; });
  std::stable_sort(mistakes.begin(), mistakes.end(), [](const auto& a, const auto& b) { return a.second > b.second; });
  mistakes.resize(std::min(mistakes.size(), kMaxMistakes));
  const auto name = [&contents](int32_t id) {
    return id == ConfusionMatrix::kBackground ? "(background)" : name_html(contents.classes[id]);
  };
  std::string rows;
  for (const auto& [cell, count] : mistakes) {
    rows += fmt::format(R"(<tr><td>{}</td><td class="text">{}</td><td>{}</td></tr>)", name(cell.first),
                        name(cell.second), count);
  }
  return fmt::format(
      "<h2>Confusion matrix</h2><p>Of the detections above conf={:.3f}. The shade is "
      "a cell's share of its row. The last column is what was missed, and the last row is the "
      R"(false detections.</p><div class="row">{}<div class="list"><table style="width:auto"><tr><th>Commonest )"
      R"(mistakes: true</th><th class="text">Predicted</th><th>Count</th></tr>{}</table></div></div>)",
      contents.validation.scores.all.best_conf, draw(matrix, contents.classes), rows);
}

// Whether every class and image that the validation refers to is among the contents'.
bool is_consistent(const ReportContents& contents) {
  const Validation& validation = contents.validation;
  const auto has_class = [&](const auto& item) {
    return item.class_id >= 0 && item.class_id < std::ssize(contents.classes);
  };
  const auto has_image = [&](int64_t image) {
    return image >= 0 && image < std::ssize(contents.images) &&
           std::ranges::all_of(contents.images[image].labels, has_class);
  };
  const auto has_example = [&](const Validation::Example& each) {
    return has_image(each.image) && std::ranges::all_of(each.detections, has_class);
  };
  const auto has_unlabelled = [&](const auto& each) { return has_image(each.image) && has_class(each.detection); };
  return validation.scores.classes.size() == contents.classes.size() &&
         std::ranges::all_of(validation.examples, has_example) && std::ranges::all_of(validation.worst, has_example) &&
         std::ranges::all_of(validation.unlabelled, has_unlabelled);
}

}  // namespace

void write_report(const fs::path& folder, const ReportContents& contents) {
  const Validation& validation = contents.validation;
  if (!is_consistent(contents)) {
    throw InvalidArgument(fmt::format("write_report: the validation is not of these {} classes and {} images",
                                      contents.classes.size(), contents.images.size()));
  }
  if (!validation.examples.empty()) {
    replace_picture(folder / kPredictionsPicture,
                    draw_examples(validation.examples, contents.images, contents.classes));
  }
  const std::string sections[] = {
      summary(contents),
      findings(contents),
      curves(contents),
      by_threshold(contents),
      by_class(contents),
      confusion(contents),
      worst_images_section(contents),
      unlabelled_section(contents),
      draw_time_shares(contents.time.parts()),
      picture(folder / kPredictionsPicture, "Labels beside predictions",
              fmt::format("A sample of the images, with the detections above conf={:.3f}.",
                          validation.scores.all.best_conf)),
      picture(folder / training_picture_name(0), "The first training batch", "As the network saw it.")};
  std::string body;
  for (const std::string& section : sections) body += section + '\n';
  replace_file(folder / "report.html", html_page(contents.title, body, std::string(kStyle).append(mistakes_style())));
}

}  // namespace berth::detect

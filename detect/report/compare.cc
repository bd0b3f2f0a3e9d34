// Reads the folders of runs, and sets them side by side.
#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <set>

#include "berth/detect/report.h"
#include "berth/train/checkpoint.h"
#include "host/chart.h"
#include "host/csv.h"
#include "host/files.h"
#include "host/html.h"
#include "host/pending_file.h"
#include "host/progress.h"
#include "host/text.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxResultsBytes = 64 << 20;
constexpr uint64_t kMaxOptionsBytes = 1 << 20;
constexpr size_t kMaxColumns = 200;
constexpr const char* kMapColumn = "metrics/mAP50-95(B)";
constexpr const char* kNone = "None";

// These only say where a run was written, and how it was started again.
constexpr std::string_view kIgnoredOptions[] = {"project", "name", "save_dir", "exist_ok", "resume"};

constexpr std::string_view kStyle = R"(
.wide{overflow-x:auto;font-size:13px}.wide th{background:#f1f4f8}.wide td{border-bottom:1px solid #e8ebf0}
.wide td,.wide th{white-space:nowrap;padding:3px 6px}
)";

// Fills in the run's epochs, seconds and curves, and adds the names of its columns that are new.
void read_results(ComparedRun& run, std::vector<std::string>& columns) {
  const fs::path path = run.folder / "results.csv";
  const auto refusal = [&path](const std::string& cause) { return FileError(path.string() + ": " + cause); };
  const std::string text = read_text(path, kMaxResultsBytes);
  std::vector<std::vector<std::string>> rows = parse_csv(text);
  if (rows.empty() || trim(rows[0][0]) != "epoch") throw refusal("its first column is not epoch");
  const size_t width = rows[0].size();
  if (width > kMaxColumns) throw refusal(fmt::format("it has {} columns, and the limit is {}", width, kMaxColumns));
  // A run that is under way may be writing its last row.
  if (!text.ends_with('\n') && rows.back().size() < width) rows.pop_back();
  if (rows.size() < 2) throw refusal("it has no epoch");

  for (size_t column = 0; column < width; ++column) {
    const std::string name(trim(rows[0][column]));
    for (size_t row = 1; row < rows.size(); ++row) {
      if (rows[row].size() != width) {
        throw refusal(fmt::format("row {} has {} cells, expected {}", row + 1, rows[row].size(), width));
      }
      const std::string cell = lowercase(std::string(trim(rows[row][column])));
      if (column > 0 && (cell.empty() || cell.ends_with("nan") || cell.ends_with("inf"))) continue;
      const std::optional<double> value = to_number(cell);
      const std::optional<int64_t> epoch = to_integer(trim(rows[row][0]));
      if (!value || !epoch || *epoch < 0 || *epoch > INT32_MAX) {
        throw refusal(fmt::format("row {} has {} for {}, expected {}", row + 1, quote(cell.substr(0, 40)), quote(name),
                                  column == 0 ? "a whole number" : "a number"));
      }
      if (column == 0) {
        run.epochs = static_cast<int>(*epoch);
      } else if (column == 1 && name == "time") {
        run.seconds = value;
      } else {
        run.curves[name][static_cast<int>(*epoch)] = *value;
      }
    }
    if (run.curves.contains(name) && std::ranges::count(columns, name) == 0) columns.push_back(name);
  }
}

// In one spelling, whichever program wrote it.
std::string option_text(const YAML::Node& value, bool is_item = false) {
  if (value.IsScalar() && !value.Scalar().empty()) {
    const std::optional<double> number = to_integer(value.Scalar()) ? std::nullopt : to_number(value.Scalar());
    return number && value.Tag() != "!" ? fmt::format("{:.6g}", *number) : value.Scalar();
  }
  if (value.size() == 0) return kNone;
  if (is_item || !value.IsSequence()) return "…";
  std::vector<std::string> items;
  for (const YAML::Node& item : value) items.push_back(option_text(item, true));
  return fmt::format("[{}]", fmt::join(items, ", "));
}

std::map<std::string, std::string> read_options(const fs::path& path) try {
  std::map<std::string, std::string> options;
  const YAML::Node file = YAML::Load(read_text(path, kMaxOptionsBytes));
  if (!file.IsMap()) throw FileError(path.string() + ": expected lines such as `epochs: 100`");
  for (const auto& entry : file) options[entry.first.as<std::string>()] = option_text(entry.second);
  options.erase("launch");
  // The device options as they were typed. `device` itself is there already, as it was chosen.
  for (const auto& entry : file["launch"]) options.emplace(entry.first.as<std::string>(), option_text(entry.second));
  return options;
} catch (const YAML::Exception& cause) {
  throw FileError(fmt::format("{} does not hold settings: {}", path.string(), cause.what()));
}

// A detector's is the epoch with the highest mAP50-95. Only its checkpoint knows what fit() monitored.
int best_epoch_of(const ComparedRun& run) {
  if (const auto map = run.curves.find(kMapColumn); map != run.curves.end()) {
    const auto best = std::ranges::max_element(map->second, {}, &std::pair<const int, double>::second);
    return best->second > 0 ? best->first : run.epochs;
  }
  const fs::path checkpoint = RunFolder::last_in(run.folder);
  const Metadata metadata = is_file(checkpoint) ? read_checkpoint_metadata(checkpoint) : Metadata();
  try {
    const int best = metadata.contains("run") ? LoopState::from_metadata(metadata).best_epoch : 0;
    return best > 0 ? std::min(best, run.epochs) : run.epochs;
  } catch (const InvalidArgument& cause) {
    throw FileError(fmt::format("{}: {}", checkpoint.string(), cause.what()));
  }
}

// Names each run by its path below the folder that holds them all.
void name_runs(std::vector<ComparedRun>& runs) {
  std::vector<fs::path> paths(runs.size());
  std::ranges::transform(runs, paths.begin(), [](const ComparedRun& run) { return fs::canonical(run.folder); });
  fs::path common = paths[0].parent_path();
  for (const fs::path& path : paths) {
    while (common.has_relative_path() && *path.parent_path().lexically_relative(common).begin() == "..") {
      common = common.parent_path();
    }
  }
  for (size_t i = 0; i < runs.size(); ++i) runs[i].name = paths[i].lexically_relative(common);
}

// An option that a run lacks, as one of an earlier version does, is no difference by itself.
std::vector<std::string> differing_options(std::span<const ComparedRun> runs) {
  std::map<std::string, std::set<std::string>> values;
  for (const ComparedRun& run : runs) {
    for (const auto& [name, value] : run.options) values[name].insert(value);
  }
  std::vector<std::string> names;
  for (const auto& [name, seen] : values) {
    if (seen.size() > 1 && std::ranges::count(kIgnoredOptions, name) == 0) names.push_back(name);
  }
  std::ranges::stable_partition(names, [](const std::string& name) { return name == "model"; });
  return names;
}

// "metrics/mAP50(B)" as "mAP50".
std::string short_name(std::string_view column) {
  if (column.starts_with("metrics/") && column.ends_with("(B)")) column = column.substr(8, column.size() - 11);
  return std::string(column);
}

bool is_rate(std::string_view column) { return column == "lr" || column.starts_with("lr/"); }

// A detector's scores, or else all that was measured.
std::vector<std::string> headline_columns(const Comparison& comparison) {
  std::vector<std::string> columns = comparison.columns;
  std::erase_if(columns, [](const std::string& name) {
    return is_rate(name) || name.starts_with("train/") || name.starts_with("val/");
  });
  return columns;
}

Series series_of(const Comparison& comparison, size_t run) {
  return {.name = comparison.runs[run].name,
          .colour = kColours[run % std::size(kColours)],
          .dashes = static_cast<int>(run / std::size(kColours))};
}

std::string table_html(const Comparison& comparison) {
  const std::vector<std::vector<std::string>> table = comparison_table(comparison);
  const size_t first_option = table[0].size() - comparison.differing_options.size();
  std::string html = R"(<div class="wide"><table>)";
  for (size_t row = 0; row < table.size(); ++row) {
    html += "<tr>";
    for (size_t column = 0; column < table[row].size(); ++column) {
      const std::string& text = table[row][column];
      html += fmt::format("<{0}{1}>{2}</{0}>", row == 0 ? "th" : "td", column >= first_option ? R"( class="text")" : "",
                          row > 0 && column == 0 ? legend_entry(series_of(comparison, row - 1)) : name_html(text));
    }
    html += "</tr>\n";
  }
  return html + "</table></div>";
}

std::string chart_html(const Comparison& comparison, const std::string& column) {
  LineChart chart{.title = short_name(column), .x_name = "epoch", .has_legend = false};
  std::vector<double> values;
  for (size_t run = 0; run < comparison.runs.size(); ++run) {
    const auto curve = comparison.runs[run].curves.find(column);
    if (curve == comparison.runs[run].curves.end()) continue;
    chart.series.emplace_back(series_of(comparison, run)).points.assign(curve->second.begin(), curve->second.end());
    for (const auto& point : curve->second) values.push_back(point.second);
  }
  // An early loss can be a thousand times the rest.
  std::ranges::sort(values);
  if (column.ends_with("loss") && !values.empty() && values[values.size() / 2] > 0) {
    chart.ceiling = 5 * values[values.size() / 2];
  }
  return draw_chart(chart);
}

}  // namespace

Comparison compare_runs(std::span<const fs::path> folders) {
  if (folders.empty() || folders.size() > kMaxComparedRuns) {
    throw InvalidArgument(fmt::format("got {} runs to compare, expected 1 to {}", folders.size(), kMaxComparedRuns));
  }
  Comparison comparison;
  std::set<fs::path> seen;
  for (const fs::path& folder : folders) {
    if (!is_folder(folder)) throw FileError(folder.string() + " is not a folder, expected that of a training run");
    if (!seen.insert(fs::canonical(folder)).second) continue;
    if (!is_file(folder / "results.csv")) {
      comparison.skipped.push_back(folder);
      continue;
    }
    ComparedRun& run = comparison.runs.emplace_back(ComparedRun{.folder = folder});
    read_results(run, comparison.columns);
    if (is_file(folder / "args.yaml")) run.options = read_options(folder / "args.yaml");
    run.best_epoch = best_epoch_of(run);
  }
  if (comparison.runs.empty()) {
    throw FileError(folders[0].string() +
                    " has no results.csv, expected the folder of a run that has finished an epoch");
  }
  name_runs(comparison.runs);
  comparison.differing_options = differing_options(comparison.runs);
  return comparison;
}

std::optional<double> ComparedRun::best(const std::string& column) const {
  const auto curve = curves.find(column);
  if (curve == curves.end() || !curve->second.contains(best_epoch)) return std::nullopt;
  return curve->second.at(best_epoch);
}

std::vector<std::vector<std::string>> comparison_table(const Comparison& comparison) {
  const std::vector<std::string> columns = headline_columns(comparison);
  std::vector<std::vector<std::string>> table{{"run", "best epoch", "time"}};
  std::ranges::transform(columns, std::back_inserter(table[0]), short_name);
  std::ranges::copy(comparison.differing_options, std::back_inserter(table[0]));
  for (const ComparedRun& run : comparison.runs) {
    std::vector<std::string>& row = table.emplace_back();
    row = {run.name, fmt::format("{} of {}", run.best_epoch, run.epochs),
           run.seconds ? format_duration(*run.seconds) : "-"};
    for (const std::string& column : columns) {
      const std::optional<double> value = run.best(column);
      row.push_back(!value                           ? "-"
                    : column.starts_with("metrics/") ? fmt::format("{:.3f}", *value)
                                                     : fmt::format("{:.4g}", *value));
    }
    for (const std::string& name : comparison.differing_options) {
      row.push_back(run.options.contains(name) ? run.options.at(name) : "-");
    }
  }
  return table;
}

void write_comparison(const fs::path& path, const Comparison& comparison) {
  std::string body =
      "<p>The values are those of each run's best epoch. The last columns are the options that differ.</p>" +
      table_html(comparison) +
      R"(<h2>Epoch by epoch</h2><p>Point at a line to see its run. A loss that is off the scale is drawn at )"
      R"(the top.</p><p class="legend" style="margin:0">)";
  for (size_t run = 0; run < comparison.runs.size(); ++run) body += legend_entry(series_of(comparison, run));
  body += "</p>";
  // The scores, then the training losses, the validation losses and the rates, each from a new row.
  std::array<std::string, 4> rows;
  for (const std::string& column : comparison.columns) {
    const size_t row = is_rate(column) ? 3 : column.starts_with("val/") ? 2 : column.starts_with("train/") ? 1 : 0;
    rows[row].insert(column == kMapColumn ? 0 : rows[row].size(), chart_html(comparison, column));
  }
  for (const std::string& row : rows) body += fmt::format(R"(<div class="row">{}</div>)", row);
  replace_file(path, html_page("Comparison of runs", body, kStyle));
}

}  // namespace berth::detect

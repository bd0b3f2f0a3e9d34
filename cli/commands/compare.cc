#include "berth/detect/report.h"
#include "cli/command.h"
#include "cli/output_options.h"
#include "cli/progress.h"
#include "cli/scores.h"

namespace berth::cli {
namespace {

struct Folders {
  std::vector<std::filesystem::path> paths;
};

void parse(const std::string& text, Folders& folders) { folders.paths.emplace_back(text); }

// The names and the options are aligned to the left, and the numbers between them to the right.
std::string table_text(const detect::Comparison& comparison) {
  std::vector<std::vector<std::string>> table = comparison_table(comparison);
  std::vector<size_t> widths(table[0].size());
  for (std::vector<std::string>& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i] = printable(row[i])));
  }
  std::string text;
  for (const std::vector<std::string>& row : table) {
    for (size_t i = 0; i < row.size(); ++i) {
      const bool is_number = i > 0 && i + comparison.differing_options.size() < row.size();
      text += is_number ? fmt::format("{:>{}}  ", row[i], widths[i]) : fmt::format("{:<{}}  ", row[i], widths[i]);
    }
    text.replace(text.find_last_not_of(' ') + 1, std::string::npos, "\n");
  }
  return text;
}

nlohmann::ordered_json run_json(const detect::ComparedRun& run, const detect::Comparison& comparison) {
  nlohmann::ordered_json json{{"name", run.name},
                              {"folder", run.folder.string()},
                              {"epochs", run.epochs},
                              {"best_epoch", run.best_epoch},
                              {"seconds", nullptr},
                              {"best", nlohmann::ordered_json::object()},
                              {"options", nlohmann::ordered_json::object()}};
  if (run.seconds) json["seconds"] = *run.seconds;
  for (const std::string& column : comparison.columns) {
    if (const std::optional<double> value = run.best(column)) json["best"][column] = *value;
  }
  for (const std::string& name : comparison.differing_options) {
    if (run.options.contains(name)) json["options"][name] = run.options.at(name);
  }
  return json;
}

class Compare final : public Command {
 public:
  void declare(Options& options) override {
    options.add("run", runs_, "A run's folder; give several, with or without run=");
    options.all.back().repeats = true;
    options.positional = "run";
    options.add("plots", plots_, "Write report.html, with the table and every run's curves");
    output_.declare(options);
    options.add("exist_ok", exist_ok_, "Write into the folder even if it exists");
  }

  Report run() override {
    if (runs_.paths.empty())
      throw InvalidArgument("expected the folders of runs, as in berth compare runs/detect/train*");
    const detect::Comparison comparison = detect::compare_runs(runs_.paths);
    Report report{table_text(comparison)};
    for (const detect::ComparedRun& run : comparison.runs) report.json["runs"].push_back(run_json(run, comparison));
    report.json["differing_options"] = comparison.differing_options;
    report.json["skipped"] = nlohmann::ordered_json::array();
    for (const std::filesystem::path& folder : comparison.skipped) {
      print_message("skipped    {}, which has no results.csv\n", printable(folder.string()));
      report.json["skipped"].push_back(folder.string());
    }
    if (!plots_) return report;
    const std::filesystem::path folder = output_.make_folder(exist_ok_);
    if (std::filesystem::exists(folder / "results.csv")) {
      throw InvalidArgument(
          fmt::format("{} is a run's folder, whose report would be lost; give another name=", folder.string()));
    }
    write_comparison(folder / "report.html", comparison);
    mention_report(folder, report);
    return report;
  }

 private:
  Folders runs_;
  bool plots_ = true;
  bool exist_ok_ = false;
  OutputOptions output_{"runs/detect", "compare"};
};

}  // namespace

std::unique_ptr<Command> compare_command() { return std::make_unique<Compare>(); }

}  // namespace berth::cli

// Pages for a person to read: the report of one run or validation, and the comparison of several runs.
#pragma once

#include "berth/detect/trainer.h"
#include "berth/detect/validation.h"

namespace berth::detect {

using berth::TimeSpent;

struct ReportContents {
  using Facts = std::vector<std::pair<std::string, std::string>>;

  std::string title;
  Facts facts;
  std::span<const std::string> classes;
  std::span<const LabelledImage> images;  // That `validation` is of.
  const Validation& validation;

  // Of a training run, and otherwise empty.
  std::span<const EpochResult> history;
  int best_epoch = 0;
  std::span<const std::string> loss_names;
  TimeSpent time;

  std::span<const Finding> findings;  // Of reading the data set.
};

// Writes val_predictions.jpg, and report.html, which needs no other file and runs no script. Each is replaced
// atomically. All strings are plain text.
void write_report(const std::filesystem::path& folder, const ReportContents& contents);

inline constexpr size_t kMaxComparedRuns = 256;

// What a run's folder says of it.
struct ComparedRun {
  // A column's value in the best epoch, if it has one.
  std::optional<double> best(const std::string& column) const;

  std::filesystem::path folder;
  std::string name;  // The end of its path, as far as that tells it from the other runs.
  int epochs = 0;
  int best_epoch = 0;  // A detector's has the highest mAP50-95. For fit(), it is the epoch of the best weights.
  std::optional<double> seconds;
  std::map<std::string, std::string> options;           // From args.yaml, if there is one.
  std::map<std::string, std::map<int, double>> curves;  // The finite values of results.csv, by column and epoch.
};

struct Comparison {
  std::vector<ComparedRun> runs;
  std::vector<std::string> columns;  // The names of all runs' curves.
  std::vector<std::string> differing_options;
  std::vector<std::filesystem::path> skipped;  // Folders with no results.csv, such as those of `berth val`.
};

// Reads the folders of train(), of fit(), of any version of Berth and of Ultralytics, also while they train. Throws
// FileError if a folder is missing or damaged, or if all are skipped.
Comparison compare_runs(std::span<const std::filesystem::path> folders);

// A row of headings, and then a row for each run: its best epoch, its time, that epoch's scores and the options that
// differ.
std::vector<std::vector<std::string>> comparison_table(const Comparison& comparison);

// Atomically writes a page with that table and a chart for each column. It needs no other file and runs no script.
void write_comparison(const std::filesystem::path& path, const Comparison& comparison);

}  // namespace berth::detect

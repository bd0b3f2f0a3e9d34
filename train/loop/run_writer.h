#pragma once

#include "berth/train/loop.h"
#include "host/background.h"
#include "train/loop/event_file.h"
#include "train/loop/results_csv.h"

namespace berth {

// Writes the files of a run in the background, in the order of the calls. Nothing is written after a failure, which the
// next wait() or check() throws.
class RunWriter {
 public:
  // `resumed_from` is empty for a new run. A run that goes on from another folder takes a copy of its best weights.
  RunWriter(std::filesystem::path folder, const std::filesystem::path& resumed_from);
  // Waits for the files, and logs a failure that nobody has heard of, as when another error ends the run.
  ~RunWriter();
  RunWriter(const RunWriter&) = delete;
  RunWriter& operator=(const RunWriter&) = delete;

  // Whether the folder holds another run's files, which stay until this run has finished an epoch.
  bool holds_other_run() const { return holds_other_run_; }
  bool has_best() const { return has_best_; }  // This run's, when it began.

  // Adds the state and what `task_metadata` gives to the checkpoint.
  void save_checkpoint(Snapshot checkpoint, LoopState state, std::function<Metadata()> task_metadata);
  // Keeps the last checkpoint under the number, from 0, of the epoch that it ended.
  void keep_checkpoint(int epoch);
  void save_best(Snapshot weights);
  // Brings results.csv and the TensorBoard event file up to date with the history.
  void save_results(const std::vector<EpochRecord>& history);
  // For any other file of the folder.
  void add(std::function<void()> job);

  void wait() { jobs_.finish(); }
  void check() { jobs_.check(); }  // Never waits.

 private:
  std::filesystem::path folder_;
  bool holds_other_run_ = false;
  bool has_best_ = false;
  std::vector<std::function<void()>> postponed_;  // Until the other run's files may be replaced.
  ResultsCsv results_;
  size_t rows_ = 0;            // In results.csv.
  EventFile events_{folder_};  // Only the jobs use it.
  Background jobs_;
};

}  // namespace berth

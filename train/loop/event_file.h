#pragma once

#include "berth/train/loop.h"

namespace berth {

// The TensorBoard event file of a run's folder. It has an event for each row of results.csv, whose step is the epoch.
class EventFile {
 public:
  explicit EventFile(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // The first call takes the run's whole history, and each later one the epochs since. A resumed run goes on in its
  // file, so each epoch is there once. A file that holds other epochs than the history's is replaced.
  void add(std::span<const EpochRecord> epochs);

 private:
  // Sets `path_`, and gives the number of epochs that this file already holds.
  size_t open(std::span<const EpochRecord> history);

  std::filesystem::path folder_;
  std::filesystem::path path_;
};

}  // namespace berth

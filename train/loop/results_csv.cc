#include "train/loop/results_csv.h"

#include <fmt/core.h>

#include <algorithm>

#include "host/csv.h"

namespace berth {

bool ResultsCsv::add_columns(const EpochRecord& epoch) {
  const size_t before = columns_.size();
  for (const auto& [name, value] : epoch.results) {
    if (std::ranges::find(columns_, name) == columns_.end()) columns_.push_back(name);
  }
  return columns_.size() > before;
}

std::string ResultsCsv::header() const {
  std::string line = "epoch,time";
  for (const std::string& name : columns_) line += ',' + csv_cell(name);
  return line + '\n';
}

std::string ResultsCsv::row(const EpochRecord& epoch) const {
  std::string line = fmt::format("{},{:.6g}", epoch.progress.epoch, epoch.progress.seconds);
  for (const std::string& name : columns_) {
    const auto found = std::ranges::find(epoch.results, name, &NamedValues::value_type::first);
    line += found == epoch.results.end() ? "," : fmt::format(",{:.6g}", found->second);
  }
  return line + '\n';
}

}  // namespace berth

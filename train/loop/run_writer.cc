#include "train/loop/run_writer.h"

#include <fmt/core.h>
#include <unistd.h>

#include <fstream>
#include <utility>

#include "berth/host/log.h"
#include "host/files.h"
#include "host/pending_file.h"

namespace berth {
namespace {

namespace fs = std::filesystem;

void copy_whole(const fs::path& from, const fs::path& to) {
  std::ifstream in(from, std::ios::binary);
  PendingFile out(to);
  for (std::string chunk(1 << 20, 0); in.read(chunk.data(), std::ssize(chunk)).gcount() > 0;) {
    out.append(std::string_view(chunk).substr(0, in.gcount()));
  }
  if (!in.eof()) throw file_error(from, "read");
  out.commit();
}

bool is_last_in(const fs::path& folder, const fs::path& checkpoint) {
  return !checkpoint.empty() && fs::weakly_canonical(checkpoint) == fs::weakly_canonical(RunFolder::last_in(folder));
}

}  // namespace

RunWriter::RunWriter(fs::path folder, const fs::path& resumed_from) : folder_(std::move(folder)) {
  PendingFile::remove_leftovers(folder_);
  PendingFile::remove_leftovers(folder_ / "weights");
  const fs::path best = RunFolder::best_in(folder_);
  if (is_last_in(folder_, resumed_from)) {
    has_best_ = is_file(best);
    return;
  }
  holds_other_run_ = is_file(RunFolder::last_in(folder_)) || is_file(best);
  // Only beside a run's last checkpoint are the best weights those that it knows of.
  const std::optional<fs::path> origin = resumed_from.empty() ? std::nullopt : RunFolder::containing(resumed_from);
  has_best_ = origin && is_last_in(*origin, resumed_from) && is_file(RunFolder::best_in(*origin));
  if (has_best_) copy_whole(RunFolder::best_in(*origin), best);
}

RunWriter::~RunWriter() {
  try {
    wait();
  } catch (const std::exception& error) {
    log(LogLevel::kError, error.what());
  }
}

void RunWriter::save_checkpoint(Snapshot checkpoint, LoopState state, std::function<Metadata()> task_metadata) {
  holds_other_run_ = holds_other_run_ && state.history.empty();
  jobs_.add([checkpoint = std::move(checkpoint), state = std::move(state), task_metadata = std::move(task_metadata),
             folder = folder_, is_next = holds_other_run_]() mutable {
    checkpoint.metadata.merge(state.to_metadata());
    checkpoint.metadata.merge(task_metadata());
    const fs::path next = RunFolder::next_in(folder);
    checkpoint.save(is_next ? next : RunFolder::last_in(folder));
    if (!is_next && unlink(next.c_str()) != 0 && errno != ENOENT) throw file_error(next, "removed");
  });
  for (std::function<void()>& job : std::exchange(postponed_, {})) add(std::move(job));
}

void RunWriter::keep_checkpoint(int epoch) {
  jobs_.add([folder = folder_, epoch] {
    copy_whole(RunFolder::last_in(folder), folder / "weights" / fmt::format("epoch{}.safetensors", epoch));
  });
}

void RunWriter::save_best(Snapshot weights) {
  jobs_.add([weights = std::move(weights), path = RunFolder::best_in(folder_)] { weights.save(path); });
}

void RunWriter::save_results(const std::vector<EpochRecord>& history) {
  if (rows_ == history.size()) return;
  bool rewrites = rows_ == 0;
  for (const EpochRecord& epoch : std::span(history).subspan(rows_)) rewrites |= results_.add_columns(epoch);
  std::string text = rewrites ? results_.header() : "";
  for (const EpochRecord& epoch : std::span(history).subspan(rewrites ? 0 : rows_)) text += results_.row(epoch);
  std::vector<EpochRecord> latest(history.begin() + static_cast<int64_t>(rows_), history.end());
  rows_ = history.size();
  jobs_.add([path = folder_ / "results.csv", text = std::move(text), rewrites] {
    if (rewrites) return replace_file(path, text);
    // Appended, so that `tail -f` follows it.
    if (!(std::ofstream(path, std::ios::app) << text << std::flush)) throw file_error(path, "written");
  });
  jobs_.add([this, latest = std::move(latest)] { events_.add(latest); });
}

void RunWriter::add(std::function<void()> job) {
  holds_other_run_ ? postponed_.push_back(std::move(job)) : jobs_.add(std::move(job));
}

}  // namespace berth

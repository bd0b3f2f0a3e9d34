#include "train/loop/event_file.h"

#include <fmt/core.h>
#include <protozero/pbf_writer.hpp>

#include <algorithm>
#include <cmath>

#include "berth/train/tfrecord.h"
#include "host/files.h"

namespace berth {
namespace {

namespace fs = std::filesystem;
using protozero::pbf_writer;

// The numbers of the fields in TensorBoard's event.proto and summary.proto, each after its message.
enum Field : protozero::pbf_tag_type {
  kEventWallTime = 1,
  kEventStep = 2,
  kEventFileVersion = 3,
  kEventSummary = 5,
  kEventSessionLog = 7,
  kSessionLogStatus = 1,
  kSummaryValue = 1,
  kValueTag = 1,
  kValueNumber = 2,
};

constexpr int kSessionStart = 1;
constexpr size_t kWallTimeBytes = 1 + sizeof(double);  // Each event starts with that field.
constexpr std::string_view kNameStart = "events.out.tfevents.";
constexpr std::string_view kNameEnd = ".berth";

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

// These two give events without their wall time. A session's start makes a TensorBoard that is already running forget
// the epochs of the file that this one replaces.
std::vector<std::string> opening_events() {
  std::vector<std::string> events(2);
  pbf_writer(events[0]).add_string(kEventFileVersion, "brain.Event:2");
  pbf_writer second(events[1]);
  pbf_writer(second, kEventSessionLog).add_enum(kSessionLogStatus, kSessionStart);
  return events;
}

std::string event_of(const EpochRecord& epoch) {
  std::string summary;
  const auto add = [&summary](const std::string& name, double number) {
    if (std::isnan(number)) return;  // Such as the scores of an epoch that was not validated.
    pbf_writer values(summary);
    pbf_writer value(values, kSummaryValue);
    value.add_string(kValueTag, name);
    value.add_float(kValueNumber, static_cast<float>(number));
  };
  if (std::ranges::count(epoch.results, "time", &NamedValues::value_type::first) == 0)
    add("time", epoch.progress.seconds);
  for (const auto& [name, number] : epoch.results) add(name, number);
  std::string bytes;
  pbf_writer event(bytes);
  event.add_int64(kEventStep, epoch.progress.epoch);
  event.add_message(kEventSummary, summary);
  return bytes;
}

void write_event(TfRecordWriter& writer, double wall_time, const std::string& fields) {
  std::string bytes;
  pbf_writer(bytes).add_double(kEventWallTime, wall_time);
  writer.write(bytes + fields);
}

// The number of epochs in a file that is whole and holds the start of the history. Otherwise nothing.
std::optional<size_t> epochs_in(const fs::path& path, std::span<const EpochRecord> history) try {
  std::vector<std::string> expected = opening_events();
  const size_t opening = expected.size();
  std::ranges::transform(history, std::back_inserter(expected), event_of);
  TfRecordReader reader(path);
  size_t count = 0;
  while (const std::optional<std::string> record = reader.next()) {
    if (count == expected.size() || record->size() < kWallTimeBytes) return std::nullopt;
    if (record->substr(kWallTimeBytes) != expected[count++]) return std::nullopt;
  }
  return count >= opening ? std::optional(count - opening) : std::nullopt;
} catch (const FileError&) {
  return std::nullopt;  // A run that was killed can leave half a record.
}

}  // namespace

size_t EventFile::open(std::span<const EpochRecord> history) {
  size_t held = 0;
  for (const fs::path& path : list_folder(folder_)) {
    const std::string name = path.filename();
    if (!name.starts_with(kNameStart) || !name.ends_with(kNameEnd)) continue;
    if (const std::optional<size_t> epochs = path_.empty() ? epochs_in(path, history) : std::nullopt) {
      path_ = path;
      held = *epochs;
    } else if (std::error_code error; !fs::remove(path, error) && error) {
      throw file_error(path, "removed", error);
    }
  }
  if (!path_.empty()) return held;
  path_ = folder_ / fmt::format("{}{:.6f}{}", kNameStart, now(), kNameEnd);
  TfRecordWriter writer(path_);
  for (const std::string& fields : opening_events()) write_event(writer, now(), fields);
  writer.close();
  return 0;
}

void EventFile::add(std::span<const EpochRecord> epochs) {
  if (path_.empty()) epochs = epochs.subspan(open(epochs));
  TfRecordWriter writer = TfRecordWriter::append_to(path_);
  for (const EpochRecord& epoch : epochs) {
    // Earlier epochs are dated back by the run's own clock.
    write_event(writer, now() - (epochs.back().progress.seconds - epoch.progress.seconds), event_of(epoch));
  }
  writer.close();
}

}  // namespace berth

// The files of a training run's folder.
#pragma once

#include <gtest/gtest.h>
#include <protozero/pbf_reader.hpp>

#include <vector>

#include "berth/train/tfrecord.h"
#include "tests/support/tensor_bytes.h"

namespace berth::test {

inline std::filesystem::path last(const std::filesystem::path& run) { return run / "weights/last.safetensors"; }
inline std::filesystem::path best(const std::filesystem::path& run) { return run / "weights/best.safetensors"; }

// The lines of results.csv, without the time.
inline std::vector<std::string> results(const std::filesystem::path& run) {
  std::vector<std::string> rows;
  std::ifstream file(run / "results.csv");
  for (std::string row; std::getline(file, row);) {
    const size_t time = row.find(',');
    rows.push_back(row.erase(time, row.find(',', time + 1) - time));
  }
  return rows;
}

// The TensorBoard event files of a run.
inline std::vector<std::filesystem::path> event_files(const std::filesystem::path& run) {
  std::vector<std::filesystem::path> files;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(run)) {
    if (path.filename().string().starts_with("events.out.tfevents.")) files.push_back(path);
  }
  return files;
}

// Each scalar in them but the time: its step, its tag and its value.
inline std::vector<std::tuple<int64_t, std::string, float>> scalars(const std::filesystem::path& run) {
  std::vector<std::tuple<int64_t, std::string, float>> all;
  for (const std::filesystem::path& path : event_files(run)) {
    for (TfRecordReader reader(path); const std::optional<std::string> record = reader.next();) {
      protozero::pbf_reader event(*record);
      const int64_t step = event.next(2) ? event.get_int64() : 0;
      for (auto summary = event.next(5) ? event.get_message() : protozero::pbf_reader(); summary.next(1);) {
        protozero::pbf_reader value = summary.get_message();
        const std::string tag = value.next(1) ? value.get_string() : "";
        if (tag != "time" && value.next(2)) all.emplace_back(step, tag, value.get_float());
      }
    }
  }
  return all;
}

inline void expect_same_outcome(const std::filesystem::path& run, const std::filesystem::path& unbroken) {
  EXPECT_TRUE(tensor_bytes(last(run)) == tensor_bytes(last(unbroken)));
  EXPECT_TRUE(contents_of(best(run)) == contents_of(best(unbroken)));
  EXPECT_EQ(results(run), results(unbroken));
  EXPECT_EQ(scalars(run), scalars(unbroken));
}

}  // namespace berth::test

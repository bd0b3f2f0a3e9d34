// What a checkpoint of fit() records of the data, so that a run does not go on with other data unnoticed.
#pragma once

#include "berth/train/fit.h"
#include "berth/train/world.h"

namespace berth {

struct DataRecord {
  // One rank's training or validation data.
  struct Part {
    AnyPipeline::Description description;
    std::string first_batch;  // Its dtypes and shapes.
  };

  // Collective. It hashes the sources, and makes the first batch of each pipeline.
  static DataRecord of(const LabelledBatches& training, const std::optional<LabelledBatches>& validation,
                       const World& world);
  // Throws InvalidArgument if the text is not that of to_text().
  static DataRecord from_text(std::string_view text);
  std::string to_text() const;

  // Throws InvalidArgument, which says what differs, unless a run on the `saved` data can go on with this. Between
  // epochs the stages may change, as for another batch size or number of ranks.
  void require_continues(const DataRecord& saved, bool inside_epoch) const;

  // By rank.
  std::vector<Part> training;
  std::vector<Part> validation;  // Empty if there is none.
};

}  // namespace berth

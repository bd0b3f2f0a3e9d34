#include "train/fit/data_record.h"

#include <algorithm>

#include "berth/placement/scope.h"
#include "core/op.h"
#include "host/json_fields.h"

namespace berth {
namespace {

using Part = DataRecord::Part;

struct Schema {
  static void fields(auto& json, DataRecord& s) { json("training", s.training)("validation", s.validation); }
  static void fields(auto& json, Part& s) {
    AnyPipeline::Description& d = s.description;
    json("samples", d.samples)("fingerprint", d.fingerprint)("splits", d.splits)("stages", d.stages);
    json("first_batch", s.first_batch);
  }
};
using Json = JsonFields<Schema>;

// Collective.
std::vector<Part> parts_of(const LabelledBatches& data, const World& world) {
  Part own{data.describe()};
  const DeviceScope on(Device("cpu"));
  for (const auto& [inputs, targets] : data.epoch(0).take(1)) {
    own.first_batch = fmt::format("{} and {}", inputs, targets.defined() ? to_string(targets) : "no targets");
  }
  std::vector<Part> all;
  for (const std::string& text : world.gather_bytes(Json::write(own))) all.push_back(Json::read<Part>("data", text));
  return all;
}

// Empty if the two have the same samples, as far as is known.
std::string change_of_samples(const Part& before, const Part& now) {
  const AnyPipeline::Description& a = before.description;
  const AnyPipeline::Description& b = now.description;
  if (a.samples != b.samples) return fmt::format("had {} samples, and now has {}", a.samples, b.samples);
  if (a.fingerprint != 0 && b.fingerprint != 0 && a.fingerprint != b.fingerprint) {
    return "now has other samples, or has them in another order";
  }
  return a.splits != b.splits ? "is now split in another way" : "";
}

// Whether all ranks take their shards from one source.
bool share_a_source(const std::vector<Part>& parts) {
  return std::all_of(parts.begin() + 1, parts.end(), [&](const Part& part) {
    return change_of_samples(parts[0], part).empty() && part.description.stages != parts[0].description.stages;
  });
}

std::string change_of(const std::vector<Part>& before, const std::vector<Part>& now, bool inside_epoch) {
  if (before.empty() || now.empty()) return "";
  if (before.size() != now.size()) {
    // Ranks that have sources of their own now divide the data in another way, so nothing compares.
    return share_a_source(before) && share_a_source(now) ? change_of_samples(before[0], now[0]) : "";
  }
  for (size_t rank = 0; rank < now.size(); ++rank) {
    if (std::string change = change_of_samples(before[rank], now[rank]); !change.empty()) return change;
    if (before[rank].description.stages != now[rank].description.stages) {
      if (inside_epoch) return "now has other stages, seeds or batch sizes, inside an epoch";
    } else if (before[rank].first_batch != now[rank].first_batch) {
      return fmt::format("began with a batch of {}, and now begins with {}", before[rank].first_batch,
                         now[rank].first_batch);
    }
  }
  return "";
}

}  // namespace

DataRecord DataRecord::of(const LabelledBatches& training, const std::optional<LabelledBatches>& validation,
                          const World& world) {
  return {parts_of(training, world), validation ? parts_of(*validation, world) : std::vector<Part>()};
}

DataRecord DataRecord::from_text(std::string_view text) { return Json::read<DataRecord>("record of the data", text); }

std::string DataRecord::to_text() const { return Json::write(*this); }

void DataRecord::require_continues(const DataRecord& saved, bool inside_epoch) const {
  const auto require_none = [](std::string_view role, const std::string& change) {
    if (change.empty()) return;
    throw InvalidArgument(fmt::format(
        "its {} data {}. Give it the data that it had. To go on with other data, call load_checkpoint(), and give "
        "first_epoch and another folder",
        role, change));
  };
  require_none("training", change_of(saved.training, training, inside_epoch));
  require_none("validation", change_of(saved.validation, validation, false));
}

}  // namespace berth

#include "detect/trainer/run_state.h"

#include <fmt/core.h>
#include <isa-l/crc64.h>
#include <yaml-cpp/yaml.h>

#include <cmath>

#include "berth/host/error.h"
#include "berth/train/checkpoint.h"
#include "host/json_fields.h"

namespace berth::detect {
namespace {

constexpr const char* kStateKey = "detector_run";

void emit(YAML::Emitter& yaml, const std::string& text) { yaml << YAML::DoubleQuoted << text; }
void emit(YAML::Emitter& yaml, const std::vector<int>& list) { yaml << YAML::Flow << list; }

template <class Number>
void emit(YAML::Emitter& yaml, Number number) {
  // YAML 1.1 readers take 1e-05 for text unless it has a point.
  std::string text = fmt::format("{}", number);
  if (std::is_floating_point_v<Number> && text.find('.') == std::string::npos) {
    text.insert(std::min(text.find('e'), text.size()), ".0");
  }
  yaml << text;
}

template <class T>
void emit(YAML::Emitter& yaml, const std::optional<T>& value) {
  if (value) return emit(yaml, *value);
  yaml << YAML::Null;
}

template <class T>
void take(const YAML::Node& node, T& value) {
  value = node.as<T>();
}

template <class T>
void take(const YAML::Node& node, std::optional<T>& value) {
  if (!node.IsNull()) value = node.as<T>();
}

struct Schema {
  static void fields(auto& json, RunState& s) {
    json("batch_size", s.batch_size)("best", s.best)("train", s.train)("val", s.val);
  }
  static void fields(auto& json, SplitFingerprint& p) {
    json("images", p.images)("boxes", p.boxes)("checksum", p.checksum);
  }
  static void fields(auto& json, Validation& v) {
    json("all", v.scores.all)("classes", v.scores.classes)("losses", v.losses);
    json("seconds_per_image", v.scores.seconds_per_image)("confusion", v.confusion.counts)("examples", v.examples);
    json("worst", v.worst)("unlabelled", v.unlabelled)("unlabelled_count", v.unlabelled_count);
  }
  static void fields(auto& json, Score& s) {
    json("images", s.images)("boxes", s.boxes)("map50", s.map50)("map50_95", s.map50_95);
    json("precision", s.precision)("recall", s.recall)("curve", s.curve)("f1", s.f1)("map75", s.map75);
    for (size_t size = 0; size < kObjectSizes.size(); ++size) json(kObjectSizes[size], s.map_by_size[size]);
    json("best_conf", s.best_conf)("best_f1", s.best_f1)("precision_by_conf", s.precision_by_conf);
    json("recall_by_conf", s.recall_by_conf)("f1_by_conf", s.f1_by_conf);
  }
  static void fields(auto& json, Validation::Unlabelled& u) { json("image", u.image)("detection", u.detection); }
  static void fields(auto& json, Validation::Example& e) { json("image", e.image)("detections", e.detections); }
  static void fields(auto& json, Detection& d) {
    json("x0", d.box.x0)("y0", d.box.y0)("x1", d.box.x1)("y1", d.box.y1)("class", d.class_id)("score", d.score);
  }
};

// What the trainer and the report index by.
bool is_coherent(const SavedRun& run) {
  const RunState& state = run.state;
  const auto is_class = [&run](int32_t id) {
    return id >= ConfusionMatrix::kBackground && id < std::ssize(run.classes);
  };
  const auto& cells = state.best.confusion.counts;
  return state.batch_size > 0 && run.loop.history.empty() == (run.loop.best_epoch == 0) &&
         (run.loop.best_epoch == 0 || state.best.scores.classes.size() == run.classes.size()) &&
         std::all_of(cells.begin(), cells.end(),
                     [&](const auto& cell) { return is_class(cell.first.first) && is_class(cell.first.second); });
}

}  // namespace

SplitFingerprint SplitFingerprint::of(const std::vector<LabelledImage>& images) {
  SplitFingerprint print{.images = std::ssize(images)};
  const auto add = [&print](const auto& items) {
    const auto bytes = std::as_bytes(std::span(items));
    print.checksum = crc64_ecma_refl(print.checksum, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  };
  for (const LabelledImage& image : images) {
    add(std::array<uint64_t, 2>{image.checksum, image.labels.size()});
    for (const Label& label : image.labels) {
      add(std::array{label.box.x0, label.box.y0, label.box.x1, label.box.y1});
      add(std::array<int32_t, 3>{label.class_id, label.crowd, label.difficult});
    }
    print.boxes += std::ssize(image.labels);
  }
  return print;
}

std::string to_yaml(const TrainOptions& options) {
  YAML::Emitter yaml;
  yaml << YAML::BeginMap;
  for_each_option(options,
                  [&yaml](const char* name, const auto& value, const char* /*meaning*/) { emit(yaml << name, value); });
  yaml << "launch" << YAML::Flow << YAML::BeginMap;
  for (const auto& [name, value] : options.launch) emit(yaml << name, value);
  yaml << YAML::EndMap << YAML::EndMap;
  return std::string(yaml.c_str()) + '\n';
}

Metadata to_metadata(const TrainOptions& options, RunState state) {
  // The curves are only drawn, and at full length those of many classes would pass the limit on a header.
  for (Score& score : state.best.scores.classes) {
    for (std::vector<float>* curve :
         {&score.curve, &score.precision_by_conf, &score.recall_by_conf, &score.f1_by_conf}) {
      for (float& value : *curve) value = std::round(value * 1000) / 1000;
    }
  }
  return {{"options", to_yaml(options)}, {kStateKey, JsonFields<Schema>::write(std::move(state))}};
}

SavedRun parse_run(const Metadata& metadata) {
  const auto field = [&metadata](const std::string& key) -> const std::string& {
    if (!metadata.contains(key)) throw InvalidArgument(fmt::format("its metadata has no {}", key));
    return metadata.at(key);
  };
  SavedRun run;
  if (field("berth_run_version") == "1") {
    migrate_progress(field("progress"), run);
    run.loop.arithmetic = field("arithmetic");
    run.lacks_scores = true;
  } else {
    run.loop = LoopState::from_metadata(metadata);
    run.state = JsonFields<Schema>::read<RunState>(kStateKey, field(kStateKey));
  }
  run.architecture = field("architecture");
  try {
    take(YAML::Load(field("names")), run.classes);  // JSON is YAML.
    const YAML::Node options = YAML::Load(field("options"));
    // An option that is newer than the run keeps its default.
    for_each_option(run.options, [&options](const char* name, auto& value, const char* /*meaning*/) {
      if (options[name]) take(options[name], value);
    });
    take(options["launch"], run.options.launch);
  } catch (const YAML::Exception& cause) {
    throw InvalidArgument(cause.what());
  }
  if (!is_coherent(run)) throw InvalidArgument("its progress contradicts itself");
  return run;
}

SavedRun read_run(const std::filesystem::path& checkpoint) {
  try {
    return parse_run(read_checkpoint_metadata(checkpoint));
  } catch (const InvalidArgument& cause) {
    throw FileError(fmt::format("{}: does not hold a run that can be resumed: {}", checkpoint.string(), cause.what()));
  }
}

}  // namespace berth::detect

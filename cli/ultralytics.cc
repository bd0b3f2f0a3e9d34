#include "cli/ultralytics.h"

#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include "berth/detect/train_options.h"
#include "host/files.h"
#include "host/progress.h"
#include "host/text.h"

namespace berth::cli {
namespace {

// The commands that Ultralytics has too, as bits.
enum Mode : uint8_t { kTrain = 1, kVal = 2, kPredict = 4, kExport = 8 };

// A key of Ultralytics' default.yaml that not all of those commands have in Berth.
struct UltralyticsKey {
  std::string_view name;
  // The values that ask for what Berth does anyway, between spaces. None is always one.
  std::string_view neutral_values;
  uint8_t modes;  // Those in which it has an effect on detection there.
};

constexpr uint8_t kNoMode = 0;  // For the keys of other tasks, and of other formats than ONNX.
constexpr uint8_t kRunning = kTrain | kVal | kPredict;
constexpr uint8_t kEveryMode = kRunning | kExport;

// As of Ultralytics 8.4.190, and then the keys that earlier releases wrote to args.yaml. A key that `train` has in
// Berth, and that is not listed, has an effect only on training.
constexpr UltralyticsKey kKeys[] = {
    {"model", "", kEveryMode},
    {"data", "", kTrain | kVal},
    {"imgsz", "", kEveryMode},
    {"batch", "", kEveryMode},
    {"device", "cpu", kRunning},
    {"workers", "", kTrain | kVal},
    {"project", "", kEveryMode},
    {"name", "", kEveryMode},
    {"exist_ok", "", kEveryMode},
    {"save", "true", kTrain | kPredict},
    {"cls_remap", "true", kTrain},
    {"verbose", "true false", kEveryMode},
    {"deterministic", "true", kTrain},
    {"single_cls", "false", kTrain | kVal},
    {"rect", "false", kRunning},
    // Berth always keeps images channels-last, and replays its step as a graph.
    {"compile", "true false default reduce-overhead max-autotune-no-cudagraphs", kRunning},
    {"channels_last", "true false", kRunning},
    {"overlap_mask", "true", kNoMode},
    {"mask_ratio", "4", kNoMode},
    {"dropout", "0", kNoMode},
    {"split", "val", kTrain | kVal},
    {"save_json", "false", kTrain | kVal},
    {"conf", "", kEveryMode},
    {"iou", "0.7", kEveryMode},
    {"max_det", "300", kEveryMode},
    {"quantize", "32 fp32", kEveryMode},
    {"dnn", "false", kVal | kPredict},
    {"plots", "true", kTrain | kVal},
    {"nms", "", kEveryMode},
    {"source", "", kPredict},
    {"vid_stride", "1", kPredict},
    {"stream_buffer", "false", kPredict},
    {"visualize", "false", kRunning},
    {"augment", "false", kRunning},
    {"agnostic_nms", "false", kEveryMode},
    {"classes", "", kRunning},
    {"retina_masks", "false", kNoMode},
    {"embed", "", kPredict},
    {"show", "false", kPredict},
    {"save_frames", "false", kPredict},
    {"save_txt", "false", kRunning},
    {"save_conf", "false", kRunning},
    {"save_crop", "false", kPredict},
    {"show_labels", "true", kPredict},
    {"show_conf", "true", kPredict},
    {"show_boxes", "true", kPredict},
    {"line_width", "", kPredict},
    {"format", "torchscript", kExport},
    {"optimize", "false", kNoMode},
    {"dynamic", "false", kExport},
    {"simplify", "true false", kExport},
    {"opset", "13", kExport},
    {"workspace", "", kNoMode},
    {"distill_model", "", kTrain},
    {"dis", "6", kNoMode},
    {"cls_pw", "0", kTrain},
    {"pose", "12", kNoMode},
    {"kobj", "1", kNoMode},
    {"rle", "1", kNoMode},
    {"angle", "1", kNoMode},
    {"dlog", "1", kNoMode},
    {"dgrad", "0.5", kNoMode},
    {"dlam", "1", kNoMode},
    {"bgr", "0", kTrain},
    {"copy_paste", "0", kNoMode},
    {"copy_paste_mode", "flip", kNoMode},
    {"auto_augment", "randaugment", kNoMode},
    {"erasing", "0.4", kNoMode},
    {"tracker", "tracktrack.yaml botsort.yaml", kNoMode},
    {"resume", "false", kTrain},

    {"half", "false", kEveryMode},
    {"int8", "false", kExport},
    {"keras", "false", kNoMode},
    {"end2end", "", kEveryMode},
    {"save_hybrid", "false", kTrain | kVal},
    {"label_smoothing", "0", kNoMode},
    {"crop_fraction", "1", kNoMode},
    {"save_dir", "", kNoMode}};

constexpr std::pair<std::string_view, Mode> kModes[] = {
    {"train", kTrain}, {"val", kVal}, {"predict", kPredict}, {"export", kExport}};
constexpr std::string_view kTasks[] = {"detect", "segment", "semantic", "depth", "classify", "pose", "obb"};

using Settings = std::vector<Setting>;

// The last one counts. Null if there is none.
const std::string* value_of(const Settings& settings, std::string_view key) {
  const auto found =
      std::find_if(settings.rbegin(), settings.rend(), [key](const Setting& each) { return each.key == key; });
  return found == settings.rend() ? nullptr : &found->value;
}

void remove(Settings& settings, std::initializer_list<std::string_view> keys) {
  std::erase_if(settings, [keys](const Setting& each) { return std::ranges::count(keys, each.key) > 0; });
}

bool is_none(const Setting& setting) { return lowercase(setting.value) == "none"; }

std::optional<UltralyticsKey> find_key(const std::string& name) {
  const auto* listed = std::ranges::find(kKeys, name, &UltralyticsKey::name);
  if (listed != std::end(kKeys)) return *listed;
  std::optional<UltralyticsKey> found;
  const detect::TrainOptions training;
  for_each_option(training, [&](const char* own, const auto& /*value*/, const char* /*meaning*/) {
    if (own == name) found = {own, "", kTrain};
  });
  return found;
}

bool is_neutral(const UltralyticsKey& key, const std::string& value) {
  return std::ranges::any_of(split_text(key.neutral_values, " "), [&value](std::string_view neutral) {
    return neutral == lowercase(value) || (to_number(neutral) && to_number(neutral) == to_number(value));
  });
}

void require_detection(const std::string& task) {
  if (task != "detect") throw InvalidArgument(fmt::format("the task is {}, and Berth has only detect", task));
}

std::string text_of(const YAML::Node& value, const std::string& key) {
  if (value.IsScalar()) return value.Scalar().empty() ? "None" : value.Scalar();
  if (value.IsNull() || (value.IsSequence() && value.size() == 0)) return "None";
  std::vector<std::string> items;
  for (const auto& item : value) {
    if (!value.IsSequence() || !item.IsScalar())
      throw InvalidArgument(fmt::format("{} is neither a value nor a list of values", key));
    items.push_back(item.Scalar());
  }
  return fmt::format("[{}]", fmt::join(items, ","));
}

// Of the device options, it gives those that `options` has.
Settings read_cfg(const std::string& path, const Options& options = {}) try {
  constexpr uint64_t kMaxBytes = 1 << 16;
  const YAML::Node file = YAML::Load(read_text(path, kMaxBytes));
  if (!file.IsMap()) throw InvalidArgument("expected lines such as `epochs: 100`");
  Settings settings;
  // Berth's own args.yaml keeps the device options as they were typed under `launch`, and they win.
  for (const YAML::Node& map : {file, file["launch"]}) {
    if (!map) continue;
    for (const auto& entry : map) {
      const auto key = entry.first.as<std::string>();
      if (map.is(file) ? key != "launch" : options.find(key) != nullptr)
        settings.push_back({key, text_of(entry.second, key)});
    }
  }
  return settings;
} catch (const InvalidArgument& cause) {
  throw FileError(fmt::format("{} does not hold settings: {}", path, cause.what()));
} catch (const YAML::Exception& cause) {
  throw FileError(fmt::format("{} does not hold settings: {}", path, cause.what()));
}

// The settings of a cfg= file that concern this command and that nothing typed replaces.
Settings cfg_settings(const std::string& path, Mode mode, const Options& options, const Settings& typed) {
  Settings settings = read_cfg(path, options);
  const bool is_ultralytics = value_of(settings, "mode") != nullptr;
  const std::string* optimizer = value_of(value_of(typed, "optimizer") != nullptr ? typed : settings, "optimizer");
  // Ultralytics writes these three, and with optimizer=auto does not use them.
  if (is_ultralytics && optimizer != nullptr && *optimizer == "auto")
    remove(settings, {"lr0", "momentum", "warmup_bias_lr"});
  // What it writes for the format when it does not export.
  if (const std::string* format = value_of(settings, "format"); format != nullptr && *format == "torchscript")
    remove(settings, {"format"});
  const bool is_of_training =
      is_ultralytics ? *value_of(settings, "mode") == "train" : value_of(settings, "nbs") != nullptr;
  if (is_of_training && mode != kTrain) {
    // These mean something else in training: the run's folder and batch, and its validation's threshold.
    remove(settings, {"name", "exist_ok", "batch"});
    if (mode != kVal) remove(settings, {"conf"});
    // An export goes beside its weights, and by default has no NMS.
    if (mode == kExport) remove(settings, {"project", "iou", "agnostic_nms"});
    if (const std::string* nms = value_of(settings, "nms"); nms != nullptr && lowercase(*nms) == "true")
      remove(settings, {"nms"});
  }
  remove(settings, {"mode", "cfg", "save_dir"});
  for (const auto& [one, other] : {std::pair{"epochs", "steps"}, {"memory_limit", "memory_fraction"}}) {
    if (value_of(typed, one) != nullptr || value_of(typed, other) != nullptr) remove(settings, {one, other});
  }

  std::vector<std::string> unused;
  std::erase_if(settings, [&](const Setting& setting) {
    const std::optional<UltralyticsKey> key = find_key(setting.key);
    if (!key || (key->modes & mode) != 0 || (!is_ultralytics && options.find(setting.key) != nullptr)) return false;
    if (!is_none(setting) && !is_neutral(*key, setting.value)) unused.push_back(setting.key);
    return true;
  });
  if (!unused.empty()) {
    print_message("cfg        these do not concern this command, and are not used: {}\n", fmt::join(unused, ", "));
  }
  return settings;
}

// Berth's way to say the same.
Settings respelled(const Setting& setting, Mode mode) {
  const auto& [key, value] = setting;
  const std::string word = lowercase(value);
  const bool infers = mode == kVal || mode == kPredict;
  if (key == "device" && value.find("-1") != std::string::npos) {
    std::vector<std::string> devices = detect::split_list(value);
    std::ranges::replace(devices, "-1", "auto");
    return {{key, fmt::format("{}", fmt::join(devices, ","))}};
  }
  if (const double share = to_number(value).value_or(0); key == "batch" && mode == kTrain && share > 0 && share < 1) {
    return {{key, "auto"}, {"memory_fraction", value}};
  }
  if (key == "amp" && word == "fp32") return {{key, "false"}};
  if (key == "amp" && mode == kTrain && (word == "bf16" || word == "fp16")) return {{key, "true"}, {"amp_dtype", word}};
  if (key == "half" && infers) return {{"amp", value}};
  if (key == "quantize" && mode != kTrain && (word == "16" || word == "fp16"))
    return {{infers ? "amp" : "half", "true"}};
  if (key == "end2end" && (word == "true" || word == "false")) return {{"nms", word == "true" ? "false" : "None"}};
  if (key == "multi_scale" && (word == "true" || word == "false")) return {{key, word == "true" ? "0.5" : "0"}};
  return {setting};
}

// For a key that the command has no option for. One that Ultralytics lacks too is left to the parser.
bool changes_nothing(const Setting& setting, std::string_view command, Mode mode) {
  const std::optional<UltralyticsKey> key = find_key(setting.key);
  if (!key) return false;
  if (is_none(setting) || is_neutral(*key, setting.value)) return true;
  const std::vector<std::string_view> neutral = split_text(key->neutral_values, " ");
  throw InvalidArgument(fmt::format("{}={}: {}; leave it out{}", setting.key, setting.value,
                                    (key->modes & mode) != 0
                                        ? fmt::format("`berth {}` lacks this option of Ultralytics", command)
                                        : fmt::format("this option has no effect on `berth {}`", command),
                                    neutral.empty() ? "" : fmt::format(", or give {}={}", setting.key, neutral[0])));
}

}  // namespace

std::string take_command(std::vector<std::string>& arguments) {
  const auto take_first = [&arguments] {
    std::string first = arguments.front();
    arguments.erase(arguments.begin());
    return first;
  };
  if (!arguments.empty() && std::ranges::count(kTasks, arguments[0]) > 0) require_detection(take_first());
  if (!arguments.empty() && arguments[0].starts_with("task=")) require_detection(take_first().substr(5));
  if (!arguments.empty() && arguments[0].find('=') == std::string::npos) {
    std::string command = take_first();
    // Ultralytics also takes the task after the mode.
    const bool is_mode = std::ranges::count(kModes, command, &std::pair<std::string_view, Mode>::first) > 0;
    if (is_mode && !arguments.empty() && std::ranges::count(kTasks, arguments[0]) > 0) require_detection(take_first());
    return command;
  }
  for (const std::string& argument : arguments) {
    if (argument.starts_with("mode=")) return argument.substr(5);
  }
  for (const std::string& argument : arguments) {
    if (!argument.starts_with("cfg=")) continue;
    const Settings settings = read_cfg(argument.substr(4));
    // Berth writes args.yaml only for training, and with no mode.
    return value_of(settings, "mode") != nullptr ? *value_of(settings, "mode") : "train";
  }
  return {};
}

std::vector<Setting> translate(std::string_view command, const Options& options, const Settings& typed) {
  const auto* known = std::ranges::find(kModes, command, &std::pair<std::string_view, Mode>::first);
  Settings given;
  if (known == std::end(kModes)) {
    given = typed;
  } else {
    const std::string* cfg = value_of(typed, "cfg");
    Settings all =
        cfg != nullptr && !is_none({"cfg", *cfg}) ? cfg_settings(*cfg, known->second, options, typed) : Settings();
    std::erase_if(all, [&typed](const Setting& each) { return value_of(typed, each.key) != nullptr; });
    all.insert(all.end(), typed.begin(), typed.end());
    if (const std::string* task = value_of(all, "task")) require_detection(*task);
    if (const std::string* mode = value_of(all, "mode"); mode != nullptr && *mode != command) {
      throw InvalidArgument(fmt::format("the command is {} and mode={}, expected one of them", command, *mode));
    }
    remove(all, {"task", "mode", "cfg"});
    for (const Setting& setting : all) {
      for (const Setting& own : respelled(setting, known->second)) {
        if (options.find(own.key) != nullptr || !changes_nothing(own, command, known->second)) given.push_back(own);
      }
    }
  }
  // None leaves an option at its default, whatever came before.
  Settings settings;
  for (const Setting& setting : given) {
    is_none(setting) && options.find(setting.key) != nullptr ? remove(settings, {setting.key})
                                                             : settings.push_back(setting);
  }
  return settings;
}

}  // namespace berth::cli

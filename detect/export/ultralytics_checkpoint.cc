// A YOLO as the pickled modules of an Ultralytics checkpoint. The tensors already have Ultralytics' names, so their
// names and shapes say what each module is.
#include <fmt/core.h>

#include <cmath>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/layout.h"
#include "berth/detect/export.h"
#include "berth/detect/yolo.h"
#include "berth/placement/scope.h"
#include "detect/export/class_names.h"
#include "detect/export/torch_writer.h"
#include "host/text.h"

namespace berth::detect {
namespace {

using python::dict;
using python::Entries;
using python::Items;
using python::list;
using python::tuple;
using python::Value;

constexpr int kSppfLayer = 9;
constexpr int kPoolSize = 5;
constexpr int kPools = 3;
constexpr int kKeyDepth = 32;
constexpr int kValueDepth = 64;

// A torch.nn.Module.
struct TorchModule {
  std::string type;  // With its Python module.
  Entries attributes;
  Entries children;
  Entries parameters;
  Entries buffers;

  Value value() const {
    Entries all = attributes;
    all.insert(all.end(), {{"training", false},
                           {"_parameters", dict(parameters)},
                           {"_buffers", dict(buffers)},
                           {"_modules", dict(children)},
                           {"_non_persistent_buffers_set", python::call("__builtin__.set", {list({})})},
                           {"_is_full_backward_hook", Value()}});
    for (const char* hooks :
         {"_backward_pre_hooks", "_backward_hooks", "_forward_hooks", "_forward_hooks_with_kwargs",
          "_forward_hooks_always_called", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_state_dict_hooks",
          "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"}) {
      all.emplace_back(hooks, python::call("collections.OrderedDict"));
    }
    return python::object(type, all);
  }
};

std::string in_torch(const std::string& name) { return "torch.nn.modules." + name; }
std::string in_ultralytics(const std::string& name) { return "ultralytics.nn.modules." + name; }
Value both(int number) { return tuple({number, number}); }

// A top-level module, with its row of the table from which Ultralytics builds a new network to fine-tune.
struct Layer {
  TorchModule module;
  Items arguments;
  int repeats = 1;
  Value inputs = -1;  // The layers that it reads. -1 is the one before it.
};

class CheckpointWriter {
 public:
  CheckpointWriter(const Model& model, const YoloSpec& spec, bool half)
      : model_(model),
        spec_(spec),
        state_(model.detector->state_dict()),
        dtype_(half ? DType::kFloat16 : DType::kFloat32),
        neck_(spec.version == YoloVersion::kV8 ? 10 : 11) {}

  std::string bytes() {
    TorchModule layers{in_torch("container.Sequential")};
    std::array<Items, 2> rows;  // The backbone's and the head's.
    for (int index = 0; index <= neck_ + 12; ++index) {
      Layer layer = layer_at(index);
      TorchModule& module = layer.module;
      const std::string name = module.type.substr(module.type.rfind('.') + 1);
      rows[index < neck_ ? 0 : 1].push_back(
          list({layer.inputs, layer.repeats, name == "Upsample" ? "nn." + name : name, list(layer.arguments)}));
      module.attributes.insert(
          module.attributes.end(),
          {{"i", index}, {"f", layer.inputs}, {"type", module.type}, {"np", parameters_in(index)}});
      layers.children.emplace_back(std::to_string(index), module.value());
    }

    // The table has this network's own channels and repeats, so it needs no factors for the size.
    const int classes = model_.detector->class_count();
    Entries table{{"nc", classes},
                  {"channels", 3},
                  {"scale", std::string(1, spec_.size)},
                  {"yaml_file", YoloSpec{spec_.version, spec_.size}.name() + ".yaml"},
                  {"backbone", list(rows[0])},
                  {"head", list(rows[1])}};
    if (is_v26()) table.insert(table.end(), {{"end2end", true}, {"reg_max", 1}});
    Entries names;
    for (int id = 0; const std::string& name : exported_class_names(model_)) names.emplace_back(id++, name);
    const Value settings =
        dict({{"task", "detect"}, {"imgsz", model_.imgsz.value_or(model_.detector->traits().imgsz)}});
    const TorchModule network{"ultralytics.nn.tasks.DetectionModel",
                              {{"yaml", dict(table)},
                               {"save", list({4, 6, neck_ - 1, neck_ + 2, neck_ + 5, neck_ + 8, neck_ + 11})},
                               {"names", dict(names)},
                               {"inplace", true},
                               {"stride", strides()},
                               {"args", settings}},
                              {{"model", layers.value()}}};
    return writer_.archive(dict({{"model", network.value()}, {"train_args", settings}, {"epoch", -1}}));
  }

 private:
  bool is_v26() const { return spec_.version == YoloVersion::kV26; }
  bool has_linear_sppf() const { return spec_.linear_sppf || is_v26(); }
  Value strides() { return writer_.tensor(constant({8, 16, 32}, {3})); }

  // Whether there is a module with tensors at this path.
  bool has(const std::string& path) const {
    const auto next = state_.lower_bound(path + '.');
    return next != state_.end() && next->first.starts_with(path + '.');
  }
  // The number of its children that are called 0, 1 and so on.
  int length_of(const std::string& path) const {
    int length = 0;
    while (has(fmt::format("{}.{}", path, length))) ++length;
    return length;
  }
  int channels_of(const std::string& unit) const { return static_cast<int>(state_.at(unit + ".conv.weight").size(0)); }
  int parameters_in(int layer) const {
    const std::string start = fmt::format("model.{}.", layer);
    int64_t count = 0;
    for (const auto& [name, tensor] : state_) {
      if (name.starts_with(start) && name.find(".running_") == std::string::npos) count += tensor.numel();
    }
    return static_cast<int>(count);
  }

  Tensor stored(const std::string& name) const {
    const Tensor values = cast(state_.at(name), dtype_);
    if (dtype_ == DType::kFloat16 && std::ranges::any_of(values.to_vector(), [](float x) { return std::isinf(x); })) {
      throw InvalidArgument(fmt::format("export: {} has values that float16 cannot hold; export without half", name));
    }
    return values;
  }
  Value parameter(const std::string& name) {
    return state_.contains(name) ? writer_.parameter(stored(name), !name.ends_with(".dfl.conv.weight")) : Value();
  }

  TorchModule convolution(const std::string& path, int stride = 1) {
    const Shape shape = state_.at(path + ".weight").shape();
    const auto out = static_cast<int>(shape[0]);
    const auto kernel = static_cast<int>(shape[2]);
    const int groups = shape[1] == 1 && kernel > 1 ? out : 1;
    const int padding = kernel / 2;
    return {.type = in_torch("conv.Conv2d"),
            .attributes = {{"in_channels", static_cast<int>(shape[1]) * groups},
                           {"out_channels", out},
                           {"kernel_size", both(kernel)},
                           {"stride", both(stride)},
                           {"padding", both(padding)},
                           {"dilation", both(1)},
                           {"transposed", false},
                           {"output_padding", both(0)},
                           {"groups", groups},
                           {"padding_mode", "zeros"},
                           {"_reversed_padding_repeated_twice", tuple({padding, padding, padding, padding})}},
            .parameters = {{"weight", parameter(path + ".weight")}, {"bias", parameter(path + ".bias")}}};
  }

  TorchModule batch_norm(const std::string& path) {
    return {.type = in_torch("batchnorm.BatchNorm2d"),
            .attributes = {{"num_features", static_cast<int>(state_.at(path + ".weight").numel())},
                           {"eps", 0.001},
                           {"momentum", 0.03},
                           {"affine", true},
                           {"track_running_stats", true}},
            .parameters = {{"weight", parameter(path + ".weight")}, {"bias", parameter(path + ".bias")}},
            .buffers = {{"running_mean", writer_.tensor(stored(path + ".running_mean"))},
                        {"running_var", writer_.tensor(stored(path + ".running_var"))},
                        {"num_batches_tracked", writer_.int64_zero()}}};
  }

  // A convolution, its batch norm and its activation.
  TorchModule unit(const std::string& path, int stride = 1) {
    const bool in_attention = path.find(".attn.") != std::string::npos;
    const bool is_linear = in_attention || path.ends_with(".ffn.1") || (path == "model.9.cv1" && has_linear_sppf());
    const bool is_depthwise = state_.at(path + ".conv.weight").size(1) == 1 && !in_attention;
    const TorchModule activation = is_linear ? TorchModule{in_torch("linear.Identity")}
                                             : TorchModule{in_torch("activation.SiLU"), {{"inplace", true}}};
    return {.type = in_ultralytics(is_depthwise ? "conv.DWConv" : "conv.Conv"),
            .children = {{"conv", convolution(path + ".conv", stride).value()},
                         {"bn", batch_norm(path + ".bn").value()},
                         {"act", activation.value()}}};
  }

  // One of Ultralytics' blocks, with these of its children.
  TorchModule block(const std::string& path, const std::string& type, Entries attributes,
                    std::initializer_list<const char*> children) {
    TorchModule module{in_ultralytics(type), std::move(attributes)};
    for (const char* name : children) module.children.emplace_back(name, inner(path + '.' + name).value());
    return module;
  }

  TorchModule container(const std::string& path, const char* type) {
    TorchModule module{in_torch(type)};
    for (int i = 0; i < length_of(path); ++i) {
      module.children.emplace_back(std::to_string(i), inner(fmt::format("{}.{}", path, i)).value());
    }
    return module;
  }

  // Only the bottlenecks of YOLOv8's neck do not add their input.
  bool adds_input(const std::string& path) const {
    return spec_.version != YoloVersion::kV8 || to_integer(split_text(path, ".")[1]).value_or(0) < neck_;
  }

  // Any module inside a layer.
  TorchModule inner(const std::string& path) {
    if (state_.contains(path + ".weight")) return convolution(path);
    if (has(path + ".bn")) return unit(path);
    if (has(path + ".0")) return container(path, "container.Sequential");
    if (has(path + ".attn")) return block(path, "block.PSABlock", {{"add", true}}, {"attn", "ffn"});
    if (has(path + ".qkv")) {
      const Entries attributes{{"num_heads", channels_of(path + ".proj") / kValueDepth},
                               {"head_dim", kValueDepth},
                               {"key_dim", kKeyDepth},
                               {"scale", 1 / std::sqrt(kKeyDepth)}};
      return block(path, "block.Attention", attributes, {"qkv", "proj", "pe"});
    }
    if (has(path + ".cv3")) return block(path, "block.C3k", {}, {"cv1", "cv2", "cv3", "m"});
    return block(path, "block.Bottleneck", {{"add", adds_input(path)}}, {"cv1", "cv2"});
  }

  Layer pyramid(const std::string& path) {
    Layer layer{block(path, "block.SPPF", {{"n", kPools}, {"add", is_v26()}}, {"cv1", "cv2"}),
                {channels_of(path + ".cv2"), kPoolSize}};
    // Ultralytics gives the first unit an activation only if the row is short.
    if (has_linear_sppf()) layer.arguments.insert(layer.arguments.end(), {kPools, is_v26()});
    const TorchModule pool{in_torch("pooling.MaxPool2d"),
                           {{"kernel_size", kPoolSize},
                            {"stride", 1},
                            {"padding", kPoolSize / 2},
                            {"dilation", 1},
                            {"return_indices", false},
                            {"ceil_mode", false}}};
    layer.module.children.emplace_back("m", pool.value());
    return layer;
  }

  // A layer that splits its channels, and passes one part through a chain of blocks.
  Layer stage(const std::string& path) {
    const int out = channels_of(path + ".cv2");
    const int width = channels_of(path + ".cv1") / 2;
    const int repeats = length_of(path + ".m");
    if (has(path + ".m.0.attn"))
      return {block(path, "block.C2PSA", {{"c", width}}, {"cv1", "cv2", "m"}), {out}, repeats};
    const bool is_v8 = spec_.version == YoloVersion::kV8;
    Layer layer{block(path, is_v8 ? "block.C2f" : "block.C3k2", {{"c", width}}, {"cv1", "cv2"}), {out}, repeats};
    layer.module.children.emplace_back("m", container(path + ".m", "container.ModuleList").value());
    const bool attends = has(path + ".m.0.1.attn");
    layer.arguments.emplace_back(is_v8 ? adds_input(path) : attends || has(path + ".m.0.cv3"));
    if (!is_v8) layer.arguments.emplace_back(static_cast<double>(width) / out);
    if (attends) layer.arguments.emplace_back(true);
    return layer;
  }

  Layer head(const std::string& path) {
    const int classes = model_.detector->class_count();
    const int bins = is_v26() ? 1 : kDistanceBins;
    TorchModule module{in_ultralytics("head.Detect"),
                       {{"nc", classes},
                        {"nl", 3},
                        {"reg_max", bins},
                        {"no", classes + 4 * bins},
                        {"stride", strides()},
                        {"inplace", true},
                        {"legacy", spec_.version == YoloVersion::kV8}}};
    const auto add_branches = [&](const std::string& prefix) {
      for (const std::string& name : {prefix + "cv2", prefix + "cv3"}) {
        module.children.emplace_back(name, container(fmt::format("{}.{}", path, name), "container.ModuleList").value());
      }
    };
    add_branches("");
    const TorchModule distances = is_v26() ? TorchModule{in_torch("linear.Identity")}
                                           : block(path + ".dfl", "block.DFL", {{"c1", bins}}, {"conv"});
    module.children.emplace_back("dfl", distances.value());
    if (is_v26()) add_branches("one2one_");
    return {module, {"nc"}, 1, list({neck_ + 5, neck_ + 8, neck_ + 11})};
  }

  Layer layer_at(int index) {
    const std::string path = fmt::format("model.{}", index);
    if (index == neck_ + 12) return head(path);
    if (index == kSppfLayer) return pyramid(path);
    if (has(path + ".bn")) return {unit(path, 2), {channels_of(path), 3, 2}};
    if (has(path)) return stage(path);
    // The neck has four concatenations, each with the earlier layer that it appends, and two upsamplings.
    const std::map<int, int> appended{{neck_ + 1, 6}, {neck_ + 4, 4}, {neck_ + 7, neck_ + 2}, {neck_ + 10, neck_ - 1}};
    if (appended.contains(index))
      return {{in_ultralytics("conv.Concat"), {{"d", 1}}}, {1}, 1, list({-1, appended.at(index)})};
    const Entries attributes{{"name", "Upsample"}, {"size", Value()},          {"scale_factor", 2.0},
                             {"mode", "nearest"},  {"align_corners", Value()}, {"recompute_scale_factor", Value()}};
    return {{in_torch("upsampling.Upsample"), attributes}, {Value(), 2, "nearest"}};
  }

  const Model& model_;
  YoloSpec spec_;
  StateDict state_;
  DType dtype_;
  int neck_;  // Its first layer.
  python::TorchWriter writer_;
};

}  // namespace

std::string to_pt(const Model& model, bool half) {
  const std::string architecture = model.detector ? model.detector->architecture() : "no detector";
  const std::optional<YoloSpec> spec = YoloSpec::parse(architecture);
  if (!spec) {
    throw InvalidArgument(fmt::format(
        "export: format=pt is for Ultralytics, which opens YOLOv8, YOLO11 and YOLO26, and this is {}", architecture));
  }
  const NoGradScope no_grad;
  const DeviceScope on(model.detector->parameters().at(0).value.device());
  return CheckpointWriter(model, *spec, half).bytes();
}

}  // namespace berth::detect

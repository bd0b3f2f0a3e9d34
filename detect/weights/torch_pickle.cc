#include "detect/weights/torch_pickle.h"

#include <fmt/core.h>

#include <algorithm>

#include "berth/core/interop.h"
#include "berth/core/ops/creation.h"
#include "berth/detect/detector.h"
#include "berth/host/error.h"
#include "detect/weights/pickle.h"
#include "host/stored_numbers.h"

namespace berth::detect {
namespace {

using Kind = PickleValue::Kind;

// Stands for whatever is absent, so that look-ups chain.
const PickleValue kNothing;

const PickleValue& or_nothing(const PickleValue* value) { return value != nullptr ? *value : kNothing; }
const PickleValue& entry(const PickleValue& dict, std::string_view key) { return or_nothing(dict.find(key)); }
const PickleValue& attribute(const PickleValue& object, std::string_view name) {
  return entry(or_nothing(object.state), name);
}
const PickleValue& argument(const PickleValue& call, size_t index) {
  const auto& all = or_nothing(call.arguments).items;
  return index < all.size() ? *all[index] : kNothing;
}

bool is_module(const PickleValue& value) { return attribute(value, "_modules").kind != Kind::kNone; }

// The call _rebuild_tensor_v2(storage, offset, sizes, strides, ...) in a tensor or parameter, or null.
const PickleValue* tensor_in(const PickleValue& value) {
  const PickleValue& data = value.text.starts_with("_rebuild_parameter") ? argument(value, 0) : value;
  return data.kind == Kind::kObject && data.text == "_rebuild_tensor_v2" ? &data : nullptr;
}

struct StorageClass {
  std::string_view name;
  size_t bytes;  // Of an element.
  DType dtype;   // That it is loaded as.
  NumberConversion convert = nullptr;
};

const StorageClass* storage_class(const PickleValue& value) {
  static constexpr StorageClass kClasses[] = {
      {"FloatStorage", 4, DType::kFloat32},
      {"HalfStorage", 2, DType::kFloat16},
      {"BFloat16Storage", 2, DType::kBFloat16},
      {"ByteStorage", 1, DType::kUInt8},
      {"BoolStorage", 1, DType::kBool},
      {"IntStorage", 4, DType::kInt32},
      {"DoubleStorage", 8, DType::kFloat32, convert_stored_number<double, float>},
      {"LongStorage", 8, DType::kInt64},
      {"ShortStorage", 2, DType::kInt32, convert_stored_number<int16_t, int32_t>},
      {"CharStorage", 1, DType::kInt32, convert_stored_number<int8_t, int32_t>}};
  for (const StorageClass& each : kClasses) {
    if (value.text == each.name) return &each;
  }
  return nullptr;
}

// Fills `tensor` from strided numbers of another type, all of which fit.
void convert_into(const Tensor& tensor, const StorageClass& type, const char* stored, const Shape& strides) {
  std::vector<std::byte> converted(tensor.numel() * size_of(tensor.dtype()));
  for (size_t i = 0; i * size_of(type.dtype) < converted.size(); ++i) {
    int64_t at = 0;
    auto rest = static_cast<int64_t>(i);
    for (int axis = tensor.rank() - 1; axis >= 0; rest /= tensor.shape()[axis--]) {
      at += rest % tensor.shape()[axis] * strides[axis];
    }
    const auto* from = reinterpret_cast<const std::byte*>(stored) + at * type.bytes;
    type.convert(from, &converted[i * size_of(type.dtype)]);
  }
  upload(tensor, converted);
}

std::string name_of(const PickleValue& value, std::string_view prefix = {}) {
  if (value.kind != Kind::kText && value.kind != Kind::kInteger) {
    throw InvalidArgument("it has a name that is neither text nor a number");
  }
  std::string name(prefix);
  name += value.kind == Kind::kText ? value.text.substr(0, kMaxNameBytes + 1) : std::to_string(value.number);
  if (name.size() > kMaxNameBytes) throw InvalidArgument(fmt::format("it has a name of over {} bytes", kMaxNameBytes));
  return name;
}

class Collector {
 public:
  Collector(const ReadStorage& read_storage, uint64_t max_bytes, TorchNetwork& network)
      : read_storage_(read_storage), max_bytes_(max_bytes), network_(network) {}

  void add_tensors(const PickleValue& dict, const std::string& prefix) {
    visit(dict);
    for (size_t i = 0; i + 1 < dict.items.size(); i += 2) {
      if (const PickleValue* call = tensor_in(*dict.items[i + 1])) add_tensor(*call, name_of(*dict.items[i], prefix));
    }
  }

  void add_module(const PickleValue& module, const std::string& prefix, int depth) {
    if (depth > kMaxModuleDepth) {
      throw InvalidArgument(fmt::format("its modules are nested more than {} deep", kMaxModuleDepth));
    }
    visit(or_nothing(module.state));
    add_tensors(attribute(module, "_parameters"), prefix);
    add_tensors(attribute(module, "_buffers"), prefix);
    const PickleValue& children = attribute(module, "_modules");
    visit(children);
    for (size_t i = 0; i + 1 < children.items.size(); i += 2) {
      const PickleValue& child = *children.items[i + 1];
      if (child.kind != Kind::kObject) continue;
      const std::string path = name_of(*children.items[i], prefix);
      network_.modules[path] = child.text.substr(0, kMaxNameBytes);
      count_part();
      add_module(child, path + ".", depth + 1);
    }
  }

 private:
  // A small pickle may refer to one value many times, so the work is limited as well as the size.
  void visit(const PickleValue& dict) {
    visited_ += dict.items.size();
    if (visited_ > 10 * kMaxPickleValues) throw InvalidArgument("it refers to the same modules over and over");
  }
  void count_part() {
    constexpr int kMaxParts = 100'000;
    if (++parts_ > kMaxParts) throw InvalidArgument(fmt::format("it has more than {} modules and tensors", kMaxParts));
  }

  void add_tensor(const PickleValue& call, const std::string& name) {
    const auto require = [&](bool condition, std::string_view cause) {
      if (!condition) throw InvalidArgument(fmt::format("its tensor {} {}", name, cause));
    };
    const auto count = [&](const PickleValue& value) {
      constexpr int64_t kMaxCount = int64_t{1} << 40;
      require(value.kind == Kind::kInteger && value.number >= 0 && value.number < kMaxCount, "has a malformed layout");
      return value.number;
    };
    count_part();
    // Its arguments are ("storage", class, key, device, elements).
    const PickleValue& storage = argument(call, 0);
    require(storage.kind == Kind::kPersistent, "has no storage");
    const StorageClass* type = storage_class(argument(storage, 1));
    const std::vector<PickleValue*>& sizes = argument(call, 2).items;
    const std::vector<PickleValue*>& steps = argument(call, 3).items;
    require(sizes.size() == steps.size(), "has a malformed layout");
    if (type == nullptr || sizes.size() > Shape::kMaxRank) return;

    const int64_t offset = count(argument(call, 1));
    Shape shape;
    Shape strides;
    // In floating point, which cannot overflow, and is exact for whatever passes the checks.
    double bytes = static_cast<double>(size_of(type->dtype));
    auto last = static_cast<double>(offset);
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      shape.push_back(count(*sizes[axis]));
      strides.push_back(count(*steps[axis]));
      bytes *= static_cast<double>(std::max<int64_t>(shape[-1], 1));
      last += static_cast<double>(shape[-1] - 1) * static_cast<double>(strides[-1]);
    }
    bytes_ += bytes;
    require(bytes_ <= static_cast<double>(max_bytes_), fmt::format("takes the weights past {} bytes", max_bytes_));

    const Tensor tensor = network_.tensors[name] = empty(shape, type->dtype);
    if (tensor.numel() == 0) return;
    const std::string_view stored = read_storage_(name_of(argument(storage, 2)));
    const size_t elements = stored.size() / type->bytes;
    require(last < static_cast<double>(elements), "reaches past the end of its storage");
    const char* first = stored.data() + offset * type->bytes;
    if (type->convert == nullptr)
      return tensor.copy_from(wrap(const_cast<char*>(first), shape, type->dtype, {strides}));
    convert_into(tensor, *type, first, strides);
  }

  const ReadStorage& read_storage_;
  uint64_t max_bytes_;
  TorchNetwork& network_;
  double bytes_ = 0;
  size_t visited_ = 0;
  int parts_ = 0;
};

const PickleValue& network_in(const Pickle& pickle) {
  const PickleValue& root = pickle.root();
  for (const char* key : {"ema", "model", "state_dict", "model_state_dict"}) {
    const PickleValue& value = entry(root, key);
    const auto is_tensor = [](const PickleValue* item) { return tensor_in(*item) != nullptr; };
    if (is_module(value) || std::any_of(value.items.begin(), value.items.end(), is_tensor)) return value;
  }
  return root;
}

// A list, or a dict from each class's number.
std::vector<std::string> class_names(const PickleValue& names) {
  const size_t step = names.kind == Kind::kSequence ? 1 : 2;
  if (names.items.size() / step > kMaxClasses) {
    throw InvalidArgument(fmt::format("it names more than {} classes", kMaxClasses));
  }
  std::vector<std::string> classes(names.items.size() / step);
  std::vector<bool> named(classes.size());
  for (size_t i = 0; i < classes.size(); ++i) {
    const size_t index = step == 1 ? i : std::strtoull(name_of(*names.items[i * step]).c_str(), nullptr, 10);
    if (index >= classes.size() || named[index]) {
      throw InvalidArgument(fmt::format("its {} class names are not numbered from 0 on", classes.size()));
    }
    named[index] = true;
    classes[index] = name_of(*names.items[i * step + step - 1]);
  }
  return classes;
}

// A number, or a height and a width.
std::optional<int> image_size(const PickleValue& imgsz) {
  int64_t longest = imgsz.number;
  for (const PickleValue* side : imgsz.items) longest = std::max(longest, side->number);
  return longest > 0 && longest <= INT32_MAX ? std::optional<int>(longest) : std::nullopt;
}

}  // namespace

TorchNetwork read_torch_pickle(std::string_view pickle, const ReadStorage& read_storage, uint64_t max_bytes) {
  const Pickle parsed(pickle);
  const PickleValue& source = network_in(parsed);
  TorchNetwork network;
  Collector collector(read_storage, max_bytes, network);
  if (is_module(source)) {
    collector.add_module(source, "", 0);
  } else {
    collector.add_tensors(source, "");
  }
  if (network.tensors.empty()) throw InvalidArgument("it holds neither a module nor a state dict with weights");

  network.classes = class_names(attribute(source, "names"));
  // A model's own arguments are a dict, or a namespace if the checkpoint was not stripped.
  const PickleValue& own = attribute(source, "args");
  for (const PickleValue* imgsz :
       {&entry(entry(parsed.root(), "train_args"), "imgsz"), &entry(own, "imgsz"), &attribute(own, "imgsz")}) {
    if (!network.imgsz) network.imgsz = image_size(*imgsz);
  }
  return network;
}

}  // namespace berth::detect

#include "detect/export/torch_writer.h"

#include <fmt/core.h>
#include <zip.h>

#include <algorithm>
#include <memory>

#include "berth/host/error.h"

namespace berth::detect::python {
namespace {

// Pickle's instructions, under the names that pickletools gives them.
constexpr const char* kProto2 = "\x80\x02";
constexpr char kStop = '.';
constexpr char kMark = '(';
constexpr char kBinInt = 'J';
constexpr char kBinFloat = 'G';
constexpr char kBinUnicode = 'X';
constexpr char kTuple = 't';
constexpr char kEmptyList = ']';
constexpr char kAppends = 'e';
constexpr char kEmptyDict = '}';
constexpr char kSetItems = 'u';
constexpr char kGlobal = 'c';
constexpr char kReduce = 'R';
constexpr char kNewObj = '\x81';
constexpr char kBuild = 'b';
constexpr char kBinPersId = 'Q';

constexpr time_t kFixedFileTime = 946'728'000;  // So that the same weights give the same file.

template <class Number>
std::string little_endian(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

Value from_code(std::string code) {
  Value value;
  value.code = std::move(code);
  return value;
}

std::string marked(const Items& items) {
  std::string code(1, kMark);
  for (const Value& item : items) code += item.code;
  return code;
}

Value global(std::string_view name) {
  const size_t dot = name.rfind('.');
  return from_code(fmt::format("{}{}\n{}\n", kGlobal, name.substr(0, dot), name.substr(dot + 1)));
}

// A zip archive of these names and contents, without compression.
std::string zip_of(const std::vector<std::pair<std::string, std::string_view>>& files) {
  const auto require = [](bool succeeded) {
    if (!succeeded) throw Error("export: the zip archive cannot be made");
  };
  const std::unique_ptr<zip_source_t, void (*)(zip_source_t*)> memory(zip_source_buffer_create(nullptr, 0, 0, nullptr),
                                                                      zip_source_free);
  require(memory != nullptr);
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip(zip_open_from_source(memory.get(), ZIP_TRUNCATE, nullptr), zip_discard);
  require(zip != nullptr);
  zip_source_keep(memory.get());  // The archive has taken one reference.
  for (const auto& [name, bytes] : files) {
    zip_source_t* source = zip_source_buffer(zip.get(), bytes.data(), bytes.size(), 0);
    const zip_int64_t index = source != nullptr ? zip_file_add(zip.get(), name.c_str(), source, 0) : -1;
    if (index < 0) zip_source_free(source);
    require(index >= 0 && zip_set_file_compression(zip.get(), index, ZIP_CM_STORE, 0) == 0 &&
            zip_file_set_mtime(zip.get(), index, kFixedFileTime, 0) == 0);
  }
  require(zip_close(zip.get()) == 0);
  std::ignore = zip.release();

  zip_stat_t facts;
  require(zip_source_stat(memory.get(), &facts) == 0 && zip_source_open(memory.get()) == 0);
  std::string bytes(facts.size, '\0');
  require(zip_source_read(memory.get(), bytes.data(), bytes.size()) == std::ssize(bytes));
  zip_source_close(memory.get());
  return bytes;
}

}  // namespace

Value::Value(int number) : code(kBinInt + little_endian(int32_t{number})) {}

Value::Value(double number) : code(little_endian(number) + kBinFloat) {
  std::ranges::reverse(code);  // This one number is big-endian.
}

Value::Value(const std::string& text) : code(kBinUnicode + little_endian(static_cast<uint32_t>(text.size())) + text) {}

Value tuple(const Items& items) { return from_code(marked(items) + kTuple); }

Value list(const Items& items) { return from_code(kEmptyList + (items.empty() ? "" : marked(items) + kAppends)); }

Value dict(const Entries& entries) {
  Items items;
  for (const auto& [key, value] : entries) items.insert(items.end(), {key, value});
  return from_code(kEmptyDict + (items.empty() ? "" : marked(items) + kSetItems));
}

Value call(std::string_view function, const Items& arguments) {
  return from_code(global(function).code + tuple(arguments).code + kReduce);
}

Value object(std::string_view type, const Entries& attributes) {
  return from_code(global(type).code + tuple({}).code + kNewObj + dict(attributes).code + kBuild);
}

Value TorchWriter::add_storage(std::string bytes, std::string_view storage_type, const Shape& shape) {
  const Value id = tuple(
      {"storage", global(storage_type), std::to_string(storages_.size()), "cpu", static_cast<int>(shape.numel())});
  storages_.push_back(std::move(bytes));
  Items sizes;
  Items strides;
  int64_t stride = shape.numel();
  for (const int64_t size : shape) {
    sizes.emplace_back(static_cast<int>(size));
    strides.emplace_back(static_cast<int>(stride /= size));
  }
  return call("torch._utils._rebuild_tensor_v2", {from_code(id.code + kBinPersId), 0, tuple(sizes), tuple(strides),
                                                  false, call("collections.OrderedDict")});
}

Value TorchWriter::tensor(const Tensor& values) {
  std::string bytes(values.numel() * size_of(values.dtype()), '\0');
  values.read(std::as_writable_bytes(std::span(bytes)));
  const char* type = values.dtype() == DType::kFloat16 ? "torch.HalfStorage" : "torch.FloatStorage";
  return add_storage(std::move(bytes), type, values.shape());
}

Value TorchWriter::parameter(const Tensor& values, bool requires_grad) {
  return call("torch._utils._rebuild_parameter", {tensor(values), requires_grad, call("collections.OrderedDict")});
}

Value TorchWriter::int64_zero() { return add_storage(little_endian(int64_t{0}), "torch.LongStorage", {}); }

std::string TorchWriter::archive(const Value& root) const {
  const std::string pickle = kProto2 + root.code + kStop;
  std::vector<std::pair<std::string, std::string_view>> files{
      {"archive/data.pkl", pickle}, {"archive/byteorder", "little"}, {"archive/version", "3\n"}};
  for (size_t i = 0; i < storages_.size(); ++i) files.emplace_back(fmt::format("archive/data/{}", i), storages_[i]);
  return zip_of(files);
}

}  // namespace berth::detect::python

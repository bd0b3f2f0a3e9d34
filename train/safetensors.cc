// A file is a little-endian 64-bit length, a JSON header of that length, and the tensors' bytes with no gaps.
#include "berth/train/safetensors.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <fstream>
#include <optional>
#include <set>

#include "berth/allocator/error.h"
#include "berth/core/ops/creation.h"

namespace berth {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr const char* kMetadataKey = "__metadata__";
constexpr int kHeaderDepth = 3;  // The header, a tensor and its shape.

struct StoredType {
  std::string_view name;
  uint64_t bytes;
  std::optional<DType> dtype;
};

// The size of a type that is not here goes unchecked.
constexpr StoredType kStoredTypes[] = {{"F32", 4, DType::kFloat32},
                                       {"BF16", 2, DType::kBFloat16},
                                       {"F16", 2, DType::kFloat16},
                                       {"U8", 1, DType::kUInt8},
                                       {"I32", 4, DType::kInt32},
                                       {"F64", 8},
                                       {"I64", 8},
                                       {"U64", 8},
                                       {"U32", 4},
                                       {"I16", 2},
                                       {"U16", 2},
                                       {"I8", 1},
                                       {"BOOL", 1}};

std::string last_error() { return std::generic_category().message(errno); }

// Takes the place of `path` on commit(), and otherwise leaves no trace.
class PendingFile {
 public:
  explicit PendingFile(fs::path path) : path_(std::move(path)) {
    static std::atomic<uint64_t> serial;
    do {
      temporary_ = fmt::format("{}.{}-{}.tmp", path_.string(), getpid(), serial++);
      descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    } while (descriptor_ < 0 && errno == EEXIST);
    require(descriptor_ >= 0);
  }
  ~PendingFile() {
    close(descriptor_);
    unlink(temporary_.c_str());
  }
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;

  void append(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
      require(written >= 0 || errno == EINTR);
      bytes = bytes.subspan(std::max<ssize_t>(written, 0));
    }
  }

  void commit() {
    require(fsync(descriptor_) == 0 && rename(temporary_.c_str(), path_.c_str()) == 0);
    // Makes the rename itself last. Some file systems cannot, and the file is whole either way.
    const int folder = open((path_.parent_path() / ".").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return;
    fsync(folder);
    close(folder);
  }

 private:
  void require(bool succeeded) const {
    if (!succeeded) throw FileError(fmt::format("{}: cannot be written: {}", path_.string(), last_error()));
  }

  fs::path path_;
  std::string temporary_;
  int descriptor_;
};

struct Entry {
  std::string name;
  std::string type;
  std::vector<int64_t> shape;
  uint64_t begin = 0;
  uint64_t end = 0;
  std::optional<DType> dtype;
};

std::vector<int64_t> parse_sizes(const std::string& name, const Json& tensor, const char* key) {
  const auto field = tensor.find(key);
  const auto is_size = [](const Json& value) { return value.is_number_unsigned() && value.get<int64_t>() >= 0; };
  if (field == tensor.end() || !field->is_array() || !std::all_of(field->begin(), field->end(), is_size)) {
    throw Error(fmt::format("tensor \"{}\" needs {} as a list of whole numbers from 0", name, key));
  }
  return field->get<std::vector<int64_t>>();
}

Entry parse_entry(const std::string& name, const Json& tensor) {
  const auto type = tensor.find("dtype");
  if (type == tensor.end() || !type->is_string()) throw Error(fmt::format("tensor \"{}\" has no dtype", name));
  const std::vector<int64_t> offsets = parse_sizes(name, tensor, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw Error(fmt::format("tensor \"{}\" needs data_offsets as [begin, end]", name));
  }
  Entry entry{name, type->get<std::string>(), parse_sizes(name, tensor, "shape"), static_cast<uint64_t>(offsets[0]),
              static_cast<uint64_t>(offsets[1])};
  for (const StoredType& stored : kStoredTypes) {
    if (stored.name != entry.type) continue;
    // Sizes of zero are left out, since the strides of an empty tensor must not overflow either.
    auto bytes = static_cast<int64_t>(stored.bytes);
    for (const int64_t size : entry.shape) {
      if (size != 0 && __builtin_mul_overflow(bytes, size, &bytes)) {
        throw Error(fmt::format("the shape of tensor \"{}\" is too large", name));
      }
    }
    if (std::count(entry.shape.begin(), entry.shape.end(), 0) != 0) bytes = 0;
    if (bytes != offsets[1] - offsets[0]) {
      throw Error(fmt::format("tensor \"{}\" has {} bytes, but its dtype and shape need {}", name,
                              entry.end - entry.begin, bytes));
    }
    if (entry.shape.size() <= Shape::kMaxRank) entry.dtype = stored.dtype;
  }
  return entry;
}

Json parse_json(const std::string& header) {
  std::set<std::string> names;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > kHeaderDepth) throw Error("its header is nested too deeply");
    if (event == Json::parse_event_t::key && depth == 1 && !names.insert(value.get<std::string>()).second) {
      throw Error(fmt::format("its header has \"{}\" twice", value.get<std::string>()));
    }
    return true;
  };
  Json json = Json::parse(header, watch, false);
  if (!json.is_object()) throw Error("its header is not a JSON object");
  return json;
}

// The entries, in the order of their bytes.
std::vector<Entry> parse_header(const std::string& header, uint64_t data_bytes,
                                std::map<std::string, std::string>& metadata) {
  const Json json = parse_json(header);
  std::vector<Entry> entries;
  for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) {
    if (name != kMetadataKey) {
      entries.push_back(parse_entry(name, value));
    } else if (value.is_object() &&
               std::all_of(value.begin(), value.end(), [](const Json& it) { return it.is_string(); })) {
      value.get_to(metadata);
    } else if (!value.is_null()) {
      throw Error("its metadata is not a map of strings");
    }
  }
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return std::tie(a.begin, a.end) < std::tie(b.begin, b.end); });
  uint64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != end) {
      throw Error(fmt::format("tensor \"{}\" starts at byte {}, expected {}", entry.name, entry.begin, end));
    }
    end = entry.end;
  }
  if (end != data_bytes) {
    throw Error(fmt::format("its tensors need {} bytes and it has {}{}", end, data_bytes,
                            end > data_bytes ? ", so it was cut short" : ""));
  }
  return entries;
}

}  // namespace

void save_safetensors(const fs::path& path, const TensorFile& file) {
  using Named = const std::pair<const std::string, Tensor>*;
  std::vector<Named> order;
  for (const auto& named : file.tensors) {
    if (!named.second.defined() || named.first == kMetadataKey) {
      throw InvalidArgument(fmt::format("save_safetensors: \"{}\" is {}", named.first,
                                        named.second.defined() ? "a reserved name" : "not defined"));
    }
    order.push_back(&named);
  }
  // Wider elements first, so that every tensor is aligned for a reader that maps the file.
  std::stable_sort(order.begin(), order.end(),
                   [](Named a, Named b) { return size_of(a->second.dtype()) > size_of(b->second.dtype()); });
  const auto bytes_of = [](const Tensor& tensor) { return tensor.numel() * size_of(tensor.dtype()); };

  Json json = Json::object();
  if (!file.metadata.empty()) json[kMetadataKey] = file.metadata;
  uint64_t offset = 0;
  for (const Named named : order) {
    const Tensor& tensor = named->second;
    const StoredType* type = std::find_if(std::begin(kStoredTypes), std::end(kStoredTypes),
                                          [&](const StoredType& stored) { return stored.dtype == tensor.dtype(); });
    json[named->first] = {{"dtype", type->name},
                          {"shape", std::vector<int64_t>(tensor.shape().begin(), tensor.shape().end())},
                          {"data_offsets", {offset, offset + bytes_of(tensor)}}};
    offset += bytes_of(tensor);
  }
  std::string header;
  try {
    header = json.dump();
  } catch (const Json::type_error&) {
    throw InvalidArgument(fmt::format("save_safetensors: a name or metadata for {} is not UTF-8", path.string()));
  }
  const uint64_t header_bytes = (header.size() + 7) / 8 * 8;
  if (header_bytes > kMaxSafetensorsHeaderBytes) {
    throw InvalidArgument(fmt::format("save_safetensors: the header for {} has {} bytes, and the limit is {}",
                                      path.string(), header_bytes, kMaxSafetensorsHeaderBytes));
  }
  header.resize(header_bytes, ' ');

  PendingFile pending(path);
  pending.append(std::as_bytes(std::span(&header_bytes, 1)));
  pending.append(std::as_bytes(std::span(header)));
  std::vector<std::byte> bytes;
  for (const Named named : order) {
    bytes.resize(bytes_of(named->second));
    named->second.read(bytes);
    pending.append(bytes);
  }
  pending.commit();
}

TensorFile load_safetensors(const fs::path& path) {
  const auto unreadable = [&](std::string_view cause) {
    return FileError(fmt::format("{}: cannot be read: {}", path.string(), cause));
  };
  const auto invalid = [&](std::string_view cause) {
    return FileError(fmt::format("{}: is not a valid safetensors file: {}", path.string(), cause));
  };
  std::error_code status;
  const uint64_t size = fs::file_size(path, status);
  if (status) throw unreadable(status.message());
  std::ifstream in(path, std::ios::binary);
  if (!in) throw unreadable(last_error());
  const auto read = [&](void* out, uint64_t count) {
    if (!in.read(static_cast<char*>(out), count)) throw unreadable(in.eof() ? "it shrank meanwhile" : last_error());
  };

  uint64_t header_bytes = 0;
  if (size < sizeof(header_bytes)) throw invalid(fmt::format("it has only {} bytes", size));
  read(&header_bytes, sizeof(header_bytes));
  const uint64_t rest = size - sizeof(header_bytes);
  if (header_bytes > kMaxSafetensorsHeaderBytes) {
    throw invalid(
        fmt::format("its header would have {} bytes, and the limit is {}", header_bytes, kMaxSafetensorsHeaderBytes));
  }
  if (header_bytes > rest) {
    throw invalid(fmt::format("its header needs {} bytes and it has {}, so it was cut short", header_bytes, rest));
  }
  std::string header(header_bytes, ' ');
  read(header.data(), header_bytes);

  TensorFile file;
  std::vector<Entry> entries;
  try {
    entries = parse_header(header, rest - header_bytes, file.metadata);
  } catch (const Error& error) {
    throw invalid(error.what());
  }
  std::vector<std::byte> bytes;
  for (const Entry& entry : entries) {
    if (!entry.dtype) {
      file.skipped[entry.name] = entry.type;
      in.seekg(entry.end - entry.begin, std::ios::cur);
      continue;
    }
    bytes.resize(entry.end - entry.begin);
    read(bytes.data(), bytes.size());
    file.tensors[entry.name] = from_bytes(bytes, Shape(entry.shape), *entry.dtype);
  }
  return file;
}

}  // namespace berth

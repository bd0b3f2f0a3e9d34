// A file is a little-endian 64-bit length, a JSON header of that length, and the tensors' bytes with no gaps.
#include "berth/train/safetensors.h"

#include <fmt/core.h>
#include <isa-l/crc64.h>
#include <nlohmann/json.hpp>

#include <bit>
#include <functional>
#include <set>
#include <utility>

#include "berth/core/ops/creation.h"
#include "berth/host/error.h"
#include "host/pending_file.h"
#include "host/stored_numbers.h"
#include "train/io/safetensors_reader.h"

namespace berth {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Entry = SafetensorsReader::Entry;

static_assert(std::endian::native == std::endian::little);

constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kChecksumKey = "berth_checksum";
constexpr int kHeaderDepth = 3;  // The header, a tensor and its shape.
constexpr size_t kLeastWriteBytes = 256 << 10;

struct StoredType {
  std::string_view name;
  uint64_t bytes;
  DType dtype;  // That it is loaded as.
  NumberConversion convert = nullptr;
};

// The size of a type that is not here goes unchecked. Saving uses the first that has the dtype.
constexpr StoredType kStoredTypes[] = {{"F32", 4, DType::kFloat32},
                                       {"BF16", 2, DType::kBFloat16},
                                       {"F16", 2, DType::kFloat16},
                                       {"U8", 1, DType::kUInt8},
                                       {"I32", 4, DType::kInt32},
                                       {"F64", 8, DType::kFloat32, convert_stored_number<double, float>},
                                       {"I64", 8, DType::kInt64},
                                       {"U64", 8, DType::kInt64, convert_stored_number<uint64_t, int64_t>},
                                       {"U32", 4, DType::kInt64, convert_stored_number<uint32_t, int64_t>},
                                       {"I16", 2, DType::kInt32, convert_stored_number<int16_t, int32_t>},
                                       {"U16", 2, DType::kInt32, convert_stored_number<uint16_t, int32_t>},
                                       {"I8", 1, DType::kInt32, convert_stored_number<int8_t, int32_t>},
                                       {"BOOL", 1, DType::kBool}};

std::string last_error() { return std::generic_category().message(errno); }

FileError unreadable(const fs::path& path, std::string_view cause) {
  return FileError(fmt::format("{}: cannot be read: {}", path.string(), cause));
}

// Of the header, with zeros for the checksum's own digits, and then of the tensors.
class Crc {
 public:
  void add(std::span<const std::byte> bytes) {
    value_ = crc64_ecma_refl(value_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  }
  std::string digits() const { return fmt::format("{:016x}", value_); }

  // Where a header has these digits for its checksum, or npos.
  static size_t find(const std::string& header, const std::string& digits) {
    const std::string key = fmt::format(R"("{}":")", kChecksumKey);
    const size_t at = header.find(key + digits);
    return at == std::string::npos ? at : at + key.size();
  }

 private:
  uint64_t value_ = 0;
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
std::vector<Entry> parse_header(const std::string& header, uint64_t data_bytes, Metadata& metadata) {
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

void require_savable(const TensorFile& file) {
  for (const auto& [name, tensor] : file.tensors) {
    if (tensor.defined() && name != kMetadataKey) continue;
    throw InvalidArgument(
        fmt::format("save_safetensors: \"{}\" is {}", name, tensor.defined() ? "a reserved name" : "not defined"));
  }
}

// A Tensor or a HostTensor, as far as a file needs to know it.
struct Source {
  const std::string* name;
  Shape shape;
  DType dtype;
  std::function<void(std::span<std::byte>)> read;

  size_t bytes() const { return shape.numel() * size_of(dtype); }
};

template <class T>
std::vector<Source> sources_of(const std::map<std::string, T>& tensors) {
  std::vector<Source> sources;
  sources.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    sources.push_back({&name, tensor.shape(), tensor.dtype(), std::bind_front(&T::read, &tensor)});
  }
  return sources;
}

void write_tensors(const fs::path& path, std::vector<Source> sources, const Metadata& metadata, Checksum checksum) {
  // Wider elements first, so that every tensor is aligned for a reader that maps the file.
  std::stable_sort(sources.begin(), sources.end(),
                   [](const Source& a, const Source& b) { return size_of(a.dtype) > size_of(b.dtype); });

  Json json = Json::object();
  if (!metadata.empty()) json[kMetadataKey] = metadata;
  if (checksum == Checksum::kYes) json[kMetadataKey][kChecksumKey] = Crc().digits();
  uint64_t offset = 0;
  for (const Source& source : sources) {
    const StoredType* type = std::find_if(std::begin(kStoredTypes), std::end(kStoredTypes),
                                          [&](const StoredType& stored) { return stored.dtype == source.dtype; });
    json[*source.name] = {{"dtype", type->name},
                          {"shape", std::vector<int64_t>(source.shape.begin(), source.shape.end())},
                          {"data_offsets", {offset, offset + source.bytes()}}};
    offset += source.bytes();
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
  Crc crc;
  const auto append = [&](std::span<const std::byte> bytes) {
    if (checksum == Checksum::kYes) crc.add(bytes);
    pending.append(bytes);
  };
  append(std::as_bytes(std::span(header)));
  // Most tensors are small, and share a write.
  std::vector<std::byte> bytes;
  size_t unwritten = 0;
  for (const Source& source : sources) {
    bytes.resize(std::max(bytes.size(), unwritten + source.bytes()));
    source.read(std::span(bytes).subspan(unwritten, source.bytes()));
    unwritten += source.bytes();
    if (unwritten >= kLeastWriteBytes) append(std::span(bytes).first(std::exchange(unwritten, 0)));
  }
  append(std::span(bytes).first(unwritten));
  if (checksum == Checksum::kYes) {
    const std::string digits = crc.digits();
    pending.write_at(sizeof(header_bytes) + Crc::find(header, Crc().digits()), std::as_bytes(std::span(digits)));
  }
  pending.commit();
}

}  // namespace

void save_safetensors(const fs::path& path, const TensorFile& file, Checksum checksum) {
  require_savable(file);
  write_tensors(path, sources_of(file.tensors), file.metadata, checksum);
}

Snapshot Snapshot::of(const TensorFile& file, HostCopy how) {
  require_savable(file);
  std::vector<Tensor> tensors;
  tensors.reserve(file.tensors.size());
  for (const auto& [name, tensor] : file.tensors) tensors.push_back(tensor);
  const std::vector<HostTensor> copies = copy_to_host(tensors, how);
  Snapshot snapshot{.metadata = file.metadata};
  auto copy = copies.begin();
  for (const auto& [name, tensor] : file.tensors) snapshot.tensors.emplace_hint(snapshot.tensors.end(), name, *copy++);
  return snapshot;
}

void Snapshot::save(const fs::path& path) const { write_tensors(path, sources_of(tensors), metadata, checksum); }

SafetensorsReader::SafetensorsReader(fs::path path) : path_(std::move(path)) {
  const auto invalid = [&](std::string_view cause) {
    return FileError(fmt::format("{}: is not a valid safetensors file: {}", path_.string(), cause));
  };
  std::error_code status;
  static_cast<void>(fs::file_size(path_, status));  // Refuses a folder or a pipe.
  if (status) throw unreadable(path_, status.message());
  in_.open(path_, std::ios::binary | std::ios::ate);
  if (!in_) throw unreadable(path_, last_error());
  // The size is that of the open file, since a run that is under way may have replaced the one at the path.
  const uint64_t size = in_.tellg();
  in_.seekg(0);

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
  data_start_ = sizeof(header_bytes) + header_bytes;

  try {
    entries_ = parse_header(header, rest - header_bytes, metadata_);
  } catch (const Error& error) {
    throw invalid(error.what());
  }
  if (const auto checksum = metadata_.extract(kChecksumKey)) {
    verify(std::move(header), checksum.mapped(), rest - header_bytes);
    checksummed_ = true;
  }
}

void SafetensorsReader::verify(std::string header, const std::string& checksum, uint64_t data_bytes) {
  Crc crc;
  if (const size_t at = Crc::find(header, checksum); at != std::string::npos) {
    header.replace(at, checksum.size(), crc.digits());
  }
  crc.add(std::as_bytes(std::span(header)));
  for (; data_bytes > 0; data_bytes -= bytes_.size()) {
    bytes_.resize(std::min<uint64_t>(data_bytes, 1 << 18));
    read(bytes_.data(), bytes_.size());
    crc.add(bytes_);
  }
  if (crc.digits() == checksum) return;
  throw FileError(fmt::format("{}: is damaged: its checksum is {}, and the {} in its metadata is {}", path_.string(),
                              crc.digits(), kChecksumKey, checksum));
}

void SafetensorsReader::read(void* out, uint64_t count) {
  if (in_.read(static_cast<char*>(out), count)) return;
  throw unreadable(path_, in_.eof() ? "it shrank meanwhile" : last_error());
}

Tensor SafetensorsReader::read(const Entry& entry) {
  bytes_.resize(entry.end - entry.begin);
  in_.seekg(data_start_ + entry.begin);
  read(bytes_.data(), bytes_.size());
  const Shape shape(entry.shape);
  const StoredType& type = *std::ranges::find(kStoredTypes, entry.type, &StoredType::name);
  if (type.convert == nullptr) return from_bytes(bytes_, shape, type.dtype);
  std::vector<std::byte> converted(shape.numel() * size_of(type.dtype));
  for (int64_t i = 0; i < shape.numel(); ++i) {
    if (!type.convert(&bytes_[i * type.bytes], &converted[i * size_of(type.dtype)])) return {};
  }
  return from_bytes(converted, shape, type.dtype);
}

TensorFile load_safetensors(const fs::path& path) {
  SafetensorsReader reader(path);
  TensorFile file{.metadata = reader.metadata()};
  for (const Entry& entry : reader.entries()) {
    if (const Tensor tensor = entry.dtype ? reader.read(entry) : Tensor(); tensor.defined()) {
      file.tensors[entry.name] = tensor;
    } else {
      file.skipped[entry.name] = entry.type;
    }
  }
  return file;
}

}  // namespace berth

// The sources of pipelines.
#include "berth/train/pipeline.h"

#include <fmt/core.h>
#include <isa-l/crc64.h>

#include <fstream>

#include "berth/allocator/memory_source.h"
#include "berth/core/ops/layout.h"
#include "berth/host/bytes.h"
#include "berth/host/error.h"
#include "berth/train/tfrecord.h"

namespace berth {
namespace {

namespace fs = std::filesystem;

// The pipeline adds the name to an error.
FileContents read_whole(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  if (error) throw FileError("cannot be read: " + error.message());
  if (size > kMaxRecordBytes) throw FileError(fmt::format("has {} bytes, and the limit is {}", size, kMaxRecordBytes));
  FileContents contents{path, std::string(size, '\0')};
  std::ifstream file(path, std::ios::binary);
  if (file.read(contents.bytes.data(), std::ssize(contents.bytes))) return contents;
  throw FileError("cannot be read: " + (file.eof() ? "it became shorter" : std::generic_category().message(errno)));
}

// Where the records of some files are. Immutable, and so thread-safe.
class RecordIndex {
 public:
  explicit RecordIndex(const std::vector<fs::path>& paths) {
    const size_t room = available_host_memory() / 2;
    size_t held = 0;
    for (const fs::path& path : paths) {
      TfRecordReader reader(path);
      File& file = files_.emplace_back(File{path, size()});
      while (std::optional<std::string> record = reader.next()) {
        offsets_.push_back(reader.position().offset);
        hashes_.push_back(collation::hash_item(*record));
        if (!reader.compressed()) continue;
        if ((held += record->size() + sizeof(std::string)) > room) {
          throw FileError(fmt::format("{}: compressed records stay in memory, and these need over {}; unpack the files",
                                      reader.place(), format_bytes(room)));
        }
        file.unpacked.push_back(std::move(*record));
      }
    }
  }

  int64_t size() const { return std::ssize(offsets_); }
  uint64_t hash(int64_t index) const { return hashes_[index]; }

  std::string read(int64_t index) const {
    const File& file = file_of(index);
    if (!file.unpacked.empty()) return file.unpacked[index - file.first];
    return read_record(file.path, {index - file.first, offsets_[index]});
  }

  std::string name(int64_t index) const {
    const File& file = file_of(index);
    return describe_record(file.path, {index - file.first, offsets_[index]});
  }

 private:
  struct File {
    fs::path path;
    int64_t first;
    std::vector<std::string> unpacked;
  };

  const File& file_of(int64_t index) const {
    return std::partition_point(files_.begin(), files_.end(),
                                [&](const File& file) { return file.first <= index; })[-1];
  }

  std::vector<File> files_;
  std::vector<uint64_t> offsets_;
  std::vector<uint64_t> hashes_;
};

}  // namespace

TensorRows::TensorRows(const Tensor& tensor, const Tensor& like) {
  if (tensor.rank() == 0 || like.rank() == 0 || tensor.size(0) != like.size(0)) {
    throw InvalidArgument(fmt::format("from_tensors: got shapes {} and {}, expected first axes of one length",
                                      to_string(like.shape()), to_string(tensor.shape())));
  }
  tensor_ = to(tensor.detach(), Device("cpu"));
  row_shape_ = Shape(std::span(tensor.shape().begin() + 1, tensor.shape().end()));
}

uint64_t collation::hash_bytes(std::span<const std::byte> bytes, uint64_t so_far) {
  return crc64_ecma_refl(so_far, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

uint64_t collation::hash_tensor(const Tensor& tensor, uint64_t so_far) {
  if (!tensor.defined()) return so_far;
  so_far = hash_item(std::string(to_string(tensor.dtype())) + to_string(tensor.shape()), so_far);
  std::vector<std::byte> bytes(tensor.numel() * size_of(tensor.dtype()));
  tensor.read(bytes);
  return hash_bytes(bytes, so_far);
}

Tensor TensorRows::operator[](int64_t index) const { return reshape(slice(tensor_, 0, index, index + 1), row_shape_); }

Pipeline<FileContents> from_files(std::vector<fs::path> paths) {
  const auto files = std::make_shared<const std::vector<fs::path>>(std::move(paths));
  return {std::ssize(*files), [files](int64_t index) { return read_whole((*files)[index]); },
          [files](int64_t index) { return (*files)[index].string(); },
          [files](int64_t index) {
            std::error_code unreadable;  // Reading the file reports that.
            return collation::hash_item(std::pair((*files)[index], fs::file_size((*files)[index], unreadable)));
          }};
}

Pipeline<std::string> from_tfrecords(const fs::path& pattern) {
  const auto records = std::make_shared<const RecordIndex>(list_shards(pattern));
  return {records->size(), [records](int64_t index) { return records->read(index); },
          [records](int64_t index) { return records->name(index); },
          [records](int64_t index) { return records->hash(index); }};
}

}  // namespace berth

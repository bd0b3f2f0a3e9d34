#pragma once

#include <fstream>
#include <optional>
#include <vector>

#include "berth/train/safetensors.h"

namespace berth {

// Reads a safetensors file one tensor at a time. Every failure is a FileError.
class SafetensorsReader {
 public:
  struct Entry {
    std::string name;
    std::string type;
    std::vector<int64_t> shape;
    uint64_t begin = 0;  // From the end of the header.
    uint64_t end = 0;
    std::optional<DType> dtype;  // That it is loaded as. Empty for an unknown type or too many axes.
  };

  // Checks the header, and the checksum if there is one.
  explicit SafetensorsReader(std::filesystem::path path);

  const Metadata& metadata() const { return metadata_; }
  bool checksummed() const { return checksummed_; }
  const std::vector<Entry>& entries() const { return entries_; }  // In the order of their bytes.
  // Onto the current device. The entry has a dtype. Undefined if it has an integer that int64 cannot hold.
  Tensor read(const Entry& entry);

 private:
  void read(void* out, uint64_t count);
  void verify(std::string header, const std::string& checksum, uint64_t data_bytes);

  std::filesystem::path path_;
  std::ifstream in_;
  uint64_t data_start_ = 0;
  Metadata metadata_;
  bool checksummed_ = false;
  std::vector<Entry> entries_;
  std::vector<std::byte> bytes_;
};

}  // namespace berth

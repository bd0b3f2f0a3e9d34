// Weight files in the safetensors format, which Python's library of that name reads and writes.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "berth/core/host_tensor.h"

namespace berth {

using Metadata = std::map<std::string, std::string>;

struct TensorFile {
  std::map<std::string, Tensor> tensors;
  Metadata metadata;  // UTF-8, like the names.
  // Filled by loading and ignored by saving: the tensors that no Tensor can hold, each with its type in the file. They
  // have integers beyond int64, too many axes, or a type such as "F8_E4M3".
  std::map<std::string, std::string> skipped;
};

// The format's own limit on the JSON header.
inline constexpr uint64_t kMaxSafetensorsHeaderBytes = 100'000'000;

// A CRC-64 of the header and the tensors, kept in the file's metadata. Other readers ignore it.
enum class Checksum : bool { kNo, kYes };

// Replaces `path` atomically and durably: after a crash or a FileError it holds its old contents or all of the new.
void save_safetensors(const std::filesystem::path& path, const TensorFile& file, Checksum checksum = Checksum::kNo);

// A file's contents at one moment. The tensors that it was taken of may change, and any thread may save it.
struct Snapshot {
  static Snapshot of(const TensorFile& file, HostCopy how = HostCopy::kAlways);

  std::map<std::string, HostTensor> tensors;
  Metadata metadata;
  Checksum checksum = Checksum::kNo;

  // Writes what save_safetensors would have, in the same way, and uses no device.
  void save(const std::filesystem::path& path) const;
};

// Puts the tensors on the current device: float64 as float32, uint32 and uint64 as int64, and int8, int16 and uint16 as
// int32. A file that is malformed, cut, or at odds with its checksum is a FileError before any tensor is made.
TensorFile load_safetensors(const std::filesystem::path& path);

}  // namespace berth

#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "allocator/lock.h"
#include "berth/allocator/allocator.h"
#include "berth/placement/device.h"

namespace berth {

class DeferredWrite;
struct TensorImpl;

// Bounds the bytes of a view: they lie in [begin, end), within `width` bytes after begin plus a multiple of `pitch`.
// That tells apart the channel slices of one buffer, whose ranges interleave.
struct Footprint {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t pitch = 0;  // Zero if the whole range counts.
  int64_t width = 0;

  bool overlaps(const Footprint& other) const;
  bool operator==(const Footprint&) const = default;
};

// Tells which of a storage's consecutive parts have been written. An optimizer learns so which gradients exist.
struct WrittenParts {
  std::vector<int64_t> ends;  // In bytes.
  std::vector<bool> written;

  // The first part that ends after this byte.
  size_t part_at(int64_t byte) const;
};

// A block of a device's memory, and a record of where it was written in place.
class Storage {
 public:
  Storage(const Device& device, size_t bytes, MemoryUse use)
      : device_(device), bytes_(bytes), use_(use), block_(device.allocator().allocate(bytes, use)) {}
  // Memory that is not the allocator's. `owner` may be null.
  Storage(const Device& device, void* data, size_t bytes, std::shared_ptr<const void> owner);
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  const Device& device() const { return device_; }
  std::byte* data() const { return static_cast<std::byte*>(block_.data); }
  size_t bytes() const { return bytes_; }
  MemoryUse use() const { return use_; }

  // Counts the in-place writes.
  uint64_t version() const { return writes_.empty() ? 0 : writes_.back().version; }
  void note_write(const Footprint& footprint);
  bool written_since(uint64_t version, const Footprint& footprint) const;
  // Null unless someone has asked for them. note_write() keeps them up to date.
  std::unique_ptr<WrittenParts>& written_parts() { return written_parts_; }
  // From now on, other code may write the memory unseen, so no recipe or copy can stand for what it holds.
  void expose() { exposed_ = true; }
  bool is_exposed() const { return borrowed_ || exposed_; }
  // Whether address_of() has given out an address in this memory, which must then stay in use.
  bool is_address_taken() const { return is_address_taken_; }
  void take_address() { is_address_taken_ = true; }
  bool is_borrowed() const { return borrowed_; }
  // Whether an op was given part of it as `into`, so that its owner expects concat() to share it.
  bool is_output_buffer() const { return is_output_buffer_; }
  void use_as_output_buffer() { is_output_buffer_ = true; }

  // A 16-bit copy of float32 parameters, which is current if its version is the storage's.
  struct Rounded {
    std::mutex mutex;
    std::shared_ptr<Storage> storage;
    DType dtype = DType::kFloat32;
    uint64_t version = 0;
  };
  Rounded& rounded() { return rounded_; }

  // A list of the tensors that share this memory. See TensorImpl::join_aliases().
  struct Aliases {
    allocator::Lock lock;
    TensorImpl* first = nullptr;
  };
  Aliases& aliases() { return aliases_; }

  // The deferred writes to this memory, and those that read it. deferred_write.cc guards the lists.
  struct Deferred {
    std::atomic<bool> has_any = false;
    std::atomic<bool> is_forbidden = false;  // Other code has its address, and may read it at any time.
    std::vector<std::shared_ptr<DeferredWrite>> writers;
    std::vector<std::weak_ptr<DeferredWrite>> readers;
  };
  Deferred& deferred() { return deferred_; }

 private:
  struct Write {
    Footprint footprint;
    uint64_t version;
  };

  Device device_;
  size_t bytes_;
  MemoryUse use_;
  Block block_;
  bool borrowed_ = false;
  bool is_output_buffer_ = false;
  std::atomic<bool> exposed_ = false;
  std::atomic<bool> is_address_taken_ = false;
  std::shared_ptr<const void> owner_;
  std::vector<Write> writes_;  // Oldest first.
  std::unique_ptr<WrittenParts> written_parts_;
  Rounded rounded_;
  Aliases aliases_;
  Deferred deferred_;
};

}  // namespace berth

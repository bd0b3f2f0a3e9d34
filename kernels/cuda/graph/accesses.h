// The device memory that a kernel reads and writes, from its arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/shared/kernel.h"

namespace berth::kernels::cuda {

struct Access {
  // kOverwrite replaces every byte of the range without reading it. kUpdate is any other write.
  enum Kind : uint8_t { kRead, kUpdate, kOverwrite };

  Kind kind = kRead;
  std::byte* data = nullptr;
  size_t bytes = 0;

  bool overlaps(const Access& other) const;
};

// Empty for a kernel that may touch anything. Only those of convolutions and batch norms are described, since they are
// what a network's branches consist of. A slice counts with the memory between its rows.
std::optional<std::vector<Access>> accesses_of(const Kernel& kernel);

}  // namespace berth::kernels::cuda

// From the user's settings to each allocator's options. The caller holds the registry's lock.
#pragma once

#include "placement/registry.h"

namespace berth::placement {

// What the whole process may take on this hardware.
size_t process_budget(const Hardware& hardware);
size_t process_budget(const MemorySettings& settings, size_t total);

// A whole device's limit covers the context and libraries too. A part's covers its pool alone.
size_t memory_limit(const Device::State& state);

// The program's choice, unless the environment overrides it.
bool allows_growth(const Hardware& hardware);

// Fixes the memory settings of the state's hardware, whose back end is open.
std::unique_ptr<Allocator> create_allocator(const Device::State& state);

// Throws InvalidArgument for a limit below 1 MiB, which was probably meant in TensorFlow's unit.
void require_limit_in_bytes(std::string_view caller, size_t limit);

}  // namespace berth::placement

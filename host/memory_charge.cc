#include "host/memory_charge.h"

#include <unistd.h>

#include <atomic>
#include <fstream>

namespace berth {
namespace {

std::atomic<size_t> charged = 0;

}  // namespace

MemoryCharge::MemoryCharge(size_t bytes) : bytes_(bytes) { charged += bytes; }

MemoryCharge::~MemoryCharge() { charged -= bytes_; }

size_t MemoryCharge::total() { return charged; }

size_t resident_bytes() {
  size_t mapped_pages = 0;
  size_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

}  // namespace berth

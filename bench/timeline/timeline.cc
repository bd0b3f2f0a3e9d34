// Records when each kernel of a process ran, also inside CUDA graphs and whoever launched it. The driver loads this
// library when CUDA_INJECTION64_PATH names it. bench/gpu_run/timeline.py reads the file that TIMELINE names.
#include <cupti.h>
#include <cxxabi.h>
#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <memory>

namespace {

constexpr size_t kBufferBytes = size_t{8} << 20;

// It stays open until the process ends, since CUPTI's own thread writes to it.
std::FILE* file = nullptr;

template <class Record>
void write_line(const Record& record, int blocks, int threads, const char* name) {
  if (record.start == 0 || record.end < record.start) return;  // CUPTI could not time it.
  fmt::print(file, "{}\t{}\t{}\t{}\t{}\t{}\t{:.200}\n", uint64_t{record.start}, uint64_t{record.end},
             uint32_t{record.streamId}, uint32_t{record.correlationId}, blocks, threads, name);
}

void write_kernel(const CUpti_ActivityKernel10& kernel) {
  const std::unique_ptr<char, decltype(&std::free)> name(abi::__cxa_demangle(kernel.name, nullptr, nullptr, nullptr),
                                                         &std::free);
  write_line(kernel, kernel.gridX * kernel.gridY * kernel.gridZ, kernel.blockX * kernel.blockY * kernel.blockZ,
             name ? name.get() : kernel.name);
}

void CUPTIAPI give_buffer(uint8_t** buffer, size_t* size, size_t* max_records) {
  *buffer = new uint8_t[kBufferBytes];
  *size = kBufferBytes;
  *max_records = 0;  // As many as fit.
}

void CUPTIAPI take_buffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*size*/, size_t filled) {
  const std::unique_ptr<uint8_t[]> owner(buffer);
  for (CUpti_Activity* record = nullptr; cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS;) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
      write_kernel(*reinterpret_cast<const CUpti_ActivityKernel10*>(record));
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
      write_line(*reinterpret_cast<const CUpti_ActivityMemset4*>(record), 0, 0, "memset");
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
      write_line(*reinterpret_cast<const CUpti_ActivityMemcpy6*>(record), 0, 0, "memcpy");
    }
  }
  std::fflush(file);
}

}  // namespace

// Returns whether it succeeded. The driver looks for this name.
extern "C" int InitializeInjection() {  // NOLINT(readability-identifier-naming)
  const char* path = std::getenv("TIMELINE");
  file = std::fopen(path != nullptr ? path : "timeline.tsv", "w");
  if (file == nullptr || cuptiActivityRegisterCallbacks(give_buffer, take_buffer) != CUPTI_SUCCESS) return 0;
  for (const auto kind :
       {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMSET, CUPTI_ACTIVITY_KIND_MEMCPY}) {
    if (cuptiActivityEnable(kind) != CUPTI_SUCCESS) return 0;
  }
  return std::atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); }) == 0 ? 1 : 0;
}

#include "nvml.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <fstream>

namespace berth::kernels::cuda {
namespace {

// Declared here, because toolkits may leave out NVML's header. This is nvmlProcessInfo_v2_t.
struct ProcessInfo {
  unsigned pid;
  unsigned long long used_bytes;
  unsigned gpu_instance;
  unsigned compute_instance;
};
constexpr unsigned long long kNotAvailable = ~0ULL;
constexpr int kSuccess = 0;
constexpr unsigned kMostProcesses = 1024;

struct Nvml {
  using ListProcesses = int (*)(void* device, unsigned* count, ProcessInfo* processes);

  template <class Function>
  Function find(const char* name) const {
    return library != nullptr ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
  }

  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  int (*init)() = find<decltype(init)>("nvmlInit_v2");
  int (*device_by_uuid)(const char* uuid, void** device) = find<decltype(device_by_uuid)>("nvmlDeviceGetHandleByUUID");
  ListProcesses compute = find<ListProcesses>("nvmlDeviceGetComputeRunningProcesses_v3");
  ListProcesses graphics = find<ListProcesses>("nvmlDeviceGetGraphicsRunningProcesses_v3");
  bool usable =
      init != nullptr && device_by_uuid != nullptr && compute != nullptr && graphics != nullptr && init() == kSuccess;
};

std::string format_uuid(const cudaUUID_t& uuid) {
  std::string text;
  for (int i = 0; i < 16; ++i) {
    if (i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += fmt::format("{:02x}", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

// Another user chose the name, and it goes to a terminal.
std::string process_name(int pid) {
  std::string name;
  std::getline(std::ifstream(fmt::format("/proc/{}/comm", pid)), name);
  std::erase_if(name, [](char c) { return c < ' ' || c > '~'; });
  return name;
}

}  // namespace

std::vector<Neighbour> gpu_processes(const cudaUUID_t& uuid) {
  static const Nvml nvml;
  if (!nvml.usable) return {};
  void* device = nullptr;
  if (nvml.device_by_uuid(("GPU-" + format_uuid(uuid)).c_str(), &device) != kSuccess &&
      nvml.device_by_uuid(("MIG-" + format_uuid(uuid)).c_str(), &device) != kSuccess) {
    return {};
  }

  std::vector<Neighbour> processes;
  for (const Nvml::ListProcesses list : {nvml.compute, nvml.graphics}) {
    std::vector<ProcessInfo> found(kMostProcesses);
    unsigned count = kMostProcesses;
    if (list(device, &count, found.data()) != kSuccess) continue;
    found.resize(count);
    for (const ProcessInfo& process : found) {
      const auto pid = static_cast<int>(process.pid);
      const bool listed = std::any_of(processes.begin(), processes.end(), [&](auto& p) { return p.pid == pid; });
      if (listed || process.used_bytes == 0 || process.used_bytes == kNotAvailable) continue;
      processes.push_back({.pid = pid, .name = process_name(pid), .bytes = process.used_bytes});
    }
  }
  return processes;
}

}  // namespace berth::kernels::cuda

#include "mock_nvml.h"

#include <algorithm>
#include <cstring>

std::vector<MockProcess> (*mock_processes)() = nullptr;

extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByUUID(const char* uuid, void** /*device*/) {
  return std::strcmp(uuid, "GPU-f0f1f2f3-f4f5-f6f7-f8f9-fafbfcfdfeff") == 0 ? 0 : 6;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void* /*device*/, unsigned* count, MockProcess* out) {
  const std::vector<MockProcess> processes = mock_processes();
  *count = std::copy(processes.begin(), processes.end(), out) - out;
  return 0;
}

// A process that both computes and draws is in both lists.
int nvmlDeviceGetGraphicsRunningProcesses_v3(void* device, unsigned* count, MockProcess* out) {
  return nvmlDeviceGetComputeRunningProcesses_v3(device, count, out);
}

}  // extern "C"

#pragma once

#include <vector>

// Laid out as nvmlProcessInfo_t.
struct MockProcess {
  unsigned pid = 0;
  unsigned long long bytes = 0;
  unsigned gpu_instance = 0;
  unsigned compute_instance = 0;
};

// What the card whose UUID is the bytes 0xf0 to 0xff runs.
extern std::vector<MockProcess> (*mock_processes)();

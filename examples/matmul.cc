// Multiplies two matrices on the first GPU and logs where each op ran. With soft placement on, a machine without a
// usable GPU runs it on the CPU, and says why.
#include <berth/berth.h>

#include <iostream>

int main() try {
  berth::configure({.allow_soft_placement = true,
                    .log_device_placement = true,
                    .gpu_options = {.per_process_gpu_memory_fraction = 0.4, .allow_growth = true}});

  const berth::DeviceScope on("/gpu:0");
  const auto a = berth::constant({1, 2, 3, 4, 5, 6}, {2, 3}, "a");
  const auto b = berth::constant({1, 2, 3, 4, 5, 6}, {3, 2}, "b");
  std::cout << berth::matmul(a, b) << '\n';  // [[22. 28.] [49. 64.]]
} catch (const berth::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// Writes one pass of YOLOv8 to a safetensors file, for compare.py.
#include <iostream>

#include "berth/berth.h"
#include "step.h"

int main(int argc, char** argv) try {
  if (argc != 7) throw berth::InvalidArgument("usage: parity_dump OUT DEVICE MODEL IMGSZ BATCH SEED");
  const berth::DeviceScope on(argv[2]);
  const berth::testing::ParityCase parity{argv[3], std::stoi(argv[4]), std::stoi(argv[5]), std::stoi(argv[6])};
  berth::save_safetensors(argv[1], {.tensors = run_parity_step(parity)});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

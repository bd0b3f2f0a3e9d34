// Trains with the weights on the CPU and a tower on each of two devices, as TensorFlow's multi-GPU tutorial does. The
// devices are two GPUs, or two parts of the only one, or else parts of the CPU. For speed, see data_parallel.cc.
#include "towers.h"

#include <iostream>

namespace {

std::vector<berth::Device> two_devices() {
  const auto gpus = berth::list_physical_devices("GPU");
  if (gpus.empty()) {
    berth::set_logical_device_configuration(berth::list_physical_devices("CPU")[0], {{}, {}, {}});
    return {berth::Device("/cpu:1"), berth::Device("/cpu:2")};
  }
  if (gpus.size() == 1) berth::set_logical_device_configuration(gpus[0], {{}, {}});
  return {berth::Device("/gpu:0"), berth::Device("/gpu:1")};
}

}  // namespace

int main() try {
  const std::vector<berth::Device> devices = two_devices();
  const berth::DeviceScope on("/cpu:0");
  example::QuadrantModel model(32);
  const berth::optim::RmsProp optimizer(model.parameters(), {});

  berth::Random random(0);
  const auto draw_batch = [&random] {
    const berth::Tensor points = berth::uniform({256, 2}, -1, 1, random);
    return std::pair(points, (berth::select(points, 1, 0) > 0) * 2 + (berth::select(points, 1, 1) > 0));
  };
  for (int step = 0; step < 200; ++step) {
    const auto [points, classes] = draw_batch();
    optimizer.zero_grad();
    example::towers_loss(model, devices, points, classes).backward();
    optimizer.step();
  }

  for (const berth::CopyCount& count : berth::copy_counts()) {
    std::cout << count.from << " -> " << count.to << ": " << count.copies << " copies, " << count.bytes << " bytes\n";
  }
  model.set_training(false);
  const auto [points, classes] = draw_batch();
  const float accuracy = berth::mean(berth::argmax(model(points), -1) == classes).item();
  std::cout << "accuracy " << accuracy << '\n';
  return accuracy > 0.9F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

// Trains one model that lies on two devices, each with its own memory limit. Activations cross between them in the
// forward pass, and their gradients cross back. Both are parts of one GPU if there is one, and otherwise of the CPU.
#include <berth/berth.h>

#include <cmath>
#include <iostream>

int main() try {
  constexpr int kSteps = 300;
  constexpr int kBatch = 128;
  const auto gpus = berth::list_physical_devices("GPU");
  const berth::PhysicalDevice whole = gpus.empty() ? berth::list_physical_devices("CPU")[0] : gpus[0];
  berth::set_visible_devices({whole});
  berth::set_logical_device_configuration(whole, {{.memory_limit = 128 << 20}, {.memory_limit = 64 << 20}});
  const std::vector<berth::Device> devices = berth::list_logical_devices(whole.device_type);

  // A layer lives where it is built, and an optimizer takes the parameters of one device.
  const auto linear_on = [](const berth::Device& device, int inputs, int outputs) {
    const berth::DeviceScope on(device);
    return berth::nn::Linear(inputs, outputs);
  };
  const berth::nn::Linear front = linear_on(devices[0], 1, 64);
  const berth::nn::Linear back = linear_on(devices[1], 64, 1);
  const berth::optim::AdamW front_optimizer(front.parameters(), {.lr = 0.02});
  const berth::optim::AdamW back_optimizer(back.parameters(), {.lr = 0.02});

  berth::Random random(0);
  berth::Tensor loss;
  berth::reset_copy_counts();
  for (int step = 0; step < kSteps; ++step) {
    std::vector<float> xs(kBatch);
    std::vector<float> sines(kBatch);
    for (int i = 0; i < kBatch; ++i) {
      xs[i] = random.uniform(-3, 3);
      sines[i] = std::sin(xs[i]);
    }

    const berth::DeviceScope first(devices[0]);
    const berth::Tensor hidden = berth::silu(front(berth::constant(xs, {kBatch, 1})));
    const berth::DeviceScope second(devices[1]);  // Its first op copies `hidden` over.
    const berth::Tensor error = back(hidden) - berth::constant(sines, {kBatch, 1});
    loss = berth::mean(error * error);

    front_optimizer.zero_grad();
    back_optimizer.zero_grad();
    loss.backward();
    front_optimizer.step();
    back_optimizer.step();
  }

  for (const berth::CopyCount& count : berth::copy_counts()) {
    std::cout << count.from << " -> " << count.to << ": " << count.copies << " copies, " << count.bytes << " bytes\n";
  }
  for (const berth::Device& device : devices) {
    std::cout << device.name() << " held at most " << berth::get_memory_info(device).peak << " bytes\n";
  }
  std::cout << "squared error " << loss << '\n';
  return loss.item() < 0.01F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

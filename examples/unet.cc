// Trains a U-Net with fit() to find the pixels of a disc in a noisy picture.
#include "unet.h"

#include <cmath>
#include <iostream>

namespace {

constexpr int kSize = 24;

// A picture, and the class of each pixel.
std::tuple<berth::Tensor, berth::Tensor> draw_disc(int64_t index) {
  berth::Random random(0, 0, index);
  const float centre_x = random.uniform(4, kSize - 4);
  const float centre_y = random.uniform(4, kSize - 4);
  const float radius = random.uniform(5, 10);
  std::vector<float> distances;
  for (int y = 0; y < kSize; ++y) {
    for (int x = 0; x < kSize; ++x) distances.push_back(std::hypot(x - centre_x, y - centre_y));
  }
  const berth::Tensor inside = berth::constant(distances, {kSize, kSize}) < radius;
  return {berth::unsqueeze(inside + berth::normal({kSize, kSize}, 0, 1, random), -1), inside};
}

}  // namespace

int main() try {
  example::UNet model(1, 2, 8, 2);
  berth::optim::AdamW optimizer(model.parameters(), {});
  const auto [train, validation] = berth::Pipeline<decltype(draw_disc(0))>(320, draw_disc).cache().split(0.8);
  const std::vector<berth::Logs> history =
      berth::fit(model, optimizer, train.shuffle().batch(8),
                 {.epochs = 3,
                  .loss = [](const auto& logits, const auto& classes) { return berth::cross_entropy(logits, classes); },
                  .metrics = {berth::accuracy()},
                  .validation = validation.batch(32),
                  .schedule = [](double progress) { return berth::optim::one_cycle(0.02, progress); }});
  // Judging each pixel alone would get about three in four right.
  std::cout << "pixel accuracy " << history.back().at("val_accuracy") << '\n';
  return history.back().at("val_accuracy") > 0.93 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

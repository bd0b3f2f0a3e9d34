// Trains a GAN, with an optimizer for each of its two networks, to draw a bright bar across a dark picture.
#include "gan.h"

#include <iostream>

int main() try {
  using berth::Tensor;
  constexpr int kSteps = 500;
  constexpr int64_t kBatch = 16;
  // All real pictures, [13, 16, 16, 1]: a bar of four rows at each height.
  const Tensor below_top =
      berth::reshape(berth::arange(16), {16, 1, 1}) - berth::reshape(berth::arange(13), {13, 1, 1, 1});
  const Tensor bars = berth::broadcast_to(berth::where(berth::logical_and(below_top >= 0, below_top < 4), 0.9F, -0.9F),
                                          {13, 16, 16, 1});

  example::Gan gan(16);
  const berth::optim::AdamWOptions options{.lr = 6e-3, .beta1 = 0.5, .weight_decay = 0};
  const berth::optim::AdamW generator_optimizer(gan.generator.parameters(), options);
  const berth::optim::AdamW discriminator_optimizer(gan.discriminator.parameters(), options);
  auto learn = berth::capture([&](const Tensor& real, const Tensor& noise) {
    const Tensor fake = gan.generator(noise);
    discriminator_optimizer.zero_grad();
    gan.discriminator_loss(real, fake).backward();
    discriminator_optimizer.step();
    generator_optimizer.zero_grad();
    gan.generator_loss(fake).backward();
    generator_optimizer.step();
  });

  berth::Random random(0);
  const auto draw_noise = [&] { return berth::normal({kBatch, 1, 1, example::Gan::kLatent}, 0, 1, random); };
  for (int step = 0; step < kSteps; ++step) {
    const Tensor chosen = berth::cast(berth::uniform({kBatch}, 0, 13, random), berth::DType::kInt32);
    learn(berth::index_select(bars, 0, chosen), draw_noise());
  }

  const berth::NoGradScope no_grad;
  gan.set_training(false);
  const Tensor fake = gan.generator(draw_noise());
  // Four of them, side by side.
  const std::vector<float> pixels = berth::transpose(berth::slice(fake, 0, 0, 4), 0, 1).to_vector();
  for (size_t i = 1; i <= pixels.size(); ++i) {
    std::cout << (pixels[i - 1] > 0 ? '#' : '.') << (i % 64 == 0 ? "\n" : i % 16 == 0 ? "  " : "");
  }
  const Tensor differences = berth::abs(berth::unsqueeze(fake, 1) - bars);
  const float error = berth::mean(berth::min(berth::mean(differences, {2, 3, 4}), 1)).item();
  std::cout << "mean distance from the nearest real picture: " << error << '\n';
  return error < 0.35F ? 0 : 1;  // A blank picture is at 0.45.
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

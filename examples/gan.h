// A DCGAN (Radford et al., 2016) for grey images of 16 pixels, with values from -1 to 1.
#pragma once

#include <berth/berth.h>

namespace example {

namespace nn = berth::nn;
using berth::Tensor;

struct Gan : berth::Module {
  static constexpr int64_t kLatent = 8;

  explicit Gan(int64_t width) {
    const berth::Conv2dOptions halving{.stride = 2, .padding = 1};
    const nn::BatchNorm::Options with_relu{berth::Activation::kRelu};
    generator.append<nn::ConvTranspose2d>(kLatent, 2 * width, 4, berth::Conv2dOptions(), 0, nn::Bias::kNo);
    generator.append<nn::BatchNorm>(2 * width, with_relu);
    generator.append<nn::ConvTranspose2d>(2 * width, width, 4, halving, 0, nn::Bias::kNo);
    generator.append<nn::BatchNorm>(width, with_relu);
    generator.append<nn::ConvTranspose2d>(width, 1, 4, halving);
    generator.append([](const Tensor& x) { return berth::tanh(x); });

    const auto leaky = [](const Tensor& x) { return berth::leaky_relu(x, 0.2F); };
    discriminator.append<nn::Conv2d>(1, width, 4, halving);
    discriminator.append(leaky);
    discriminator.append<nn::Conv2d>(width, 2 * width, 4, halving, nn::Bias::kNo);
    discriminator.append<nn::BatchNorm>(2 * width);
    discriminator.append(leaky);
    discriminator.append<nn::Conv2d>(2 * width, 1, 4);

    for (const berth::Parameter& parameter : parameters()) {
      if (parameter.role == berth::Role::kWeight) nn::init::normal(parameter.value, 0, 0.02F);
    }
  }

  // How far the discriminator is from calling all these images real (1) or fake (0).
  Tensor loss(const Tensor& images, float label) const {
    const Tensor logits = discriminator(images);
    return berth::binary_cross_entropy_with_logits(logits, berth::full(logits.shape(), label));
  }

  Tensor discriminator_loss(const Tensor& real, const Tensor& fake) const {
    const Tensor on_real = loss(real, 1);
    return on_real + loss(fake.detach(), 0);
  }

  // Its gradient goes through the discriminator, and only to the generator's weights.
  Tensor generator_loss(const Tensor& fake) const {
    discriminator.set_requires_grad(false);
    Tensor result = loss(fake, 1);
    discriminator.set_requires_grad(true);
    return result;
  }

  nn::Sequential& generator = add<nn::Sequential>("generator");  // Takes noise [N, 1, 1, kLatent].
  nn::Sequential& discriminator = add<nn::Sequential>("discriminator");
};

}  // namespace example

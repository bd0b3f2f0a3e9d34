// Trains a small GPT, in mixed precision, to continue a text byte by byte. It then generates with a key-value cache, so
// that each new byte takes one position's work.
#include <iostream>

#include "text.h"
#include "transformer.h"

namespace {

constexpr int64_t kContext = 32;

// Returns the last loss.
float train(example::Transformer& model) {
  constexpr int kSteps = 200;
  constexpr int kBatch = 16;
  berth::optim::AdamW optimizer(model.parameters(), {.step = {.max_gradient_norm = 1, .loss_scaling = true}});
  berth::Random random(0);
  berth::Tensor loss;
  for (int step = 0; step < kSteps; ++step) {
    const berth::Tensor bytes = example::draw_passages(kBatch, kContext + 1, random);

    const berth::MixedPrecisionScope mixed;
    const berth::Tensor logits = model(berth::slice(bytes, 1, 0, kContext));
    loss = berth::cross_entropy(logits, berth::slice(bytes, 1, 1, kContext + 1));
    optimizer.set_lr(berth::optim::cosine(0.02, 0, static_cast<double>(step) / kSteps));
    optimizer.zero_grad();
    loss.backward(optimizer.loss_scale());
    optimizer.step();
    if (step % 50 == 49) std::cout << "step " << step + 1 << ": cross-entropy " << loss << '\n';
  }
  return loss.item();
}

std::string generate(example::Transformer& model, std::string text, size_t length) {
  constexpr float kTemperature = 0.5F;
  const berth::NoGradScope no_grad;
  model.set_training(false);
  const berth::Tensor random_state = berth::make_random_state(0);
  example::Transformer::Cache cache;
  for (std::string unseen = text; text.size() < length;) {
    const berth::Tensor logits = model(example::as_tensor(unseen, 1), cache)[{0, -1}];
    const auto [likeliest, bytes] = berth::topk(logits, 5);
    const berth::Tensor chosen = berth::multinomial(berth::softmax(likeliest / kTemperature), 1, random_state);
    text += static_cast<char>(bytes[chosen].item());
    // The positions are learnt, so a full cache starts again from the end of the text.
    if (cache[0].length() == kContext) cache.clear();
    unseen = text.substr(text.size() - (cache.empty() ? kContext / 2 : 1));
  }
  return text;
}

}  // namespace

int main() try {
  example::Transformer model(kContext, 48, 4, 2, 0.1F);
  const float loss = train(model);
  std::cout << generate(model, std::string(example::kText.substr(0, kContext / 2)), example::kText.size()) << '\n';
  return loss < 0.5F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

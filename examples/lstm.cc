// Trains an LSTM by truncated backpropagation through time: its state goes on from one piece of a passage to the next,
// and its gradient does not. It then recites the text, one byte at a time.
#include "lstm.h"

#include <iostream>

#include "text.h"

int main() try {
  constexpr int kPassages = 150;
  constexpr int64_t kPiece = 16;
  constexpr int64_t kPassage = 3 * kPiece;
  example::LstmModel model(48);
  berth::optim::AdamW optimizer(model.parameters(), {.beta2 = 0.99, .step = {.max_gradient_norm = 1}});
  berth::Random random(0);
  berth::Tensor loss;
  for (int passage = 0; passage < kPassages; ++passage) {
    optimizer.set_lr(berth::optim::step_decay(0.02, 0.2, {0.85}, static_cast<double>(passage) / kPassages));
    const berth::Tensor bytes = example::draw_passages(16, kPassage + 1, random);
    berth::nn::RecurrentState state;
    for (int64_t at = 0; at < kPassage; at += kPiece) {
      const berth::Tensor logits = model(berth::slice(bytes, 1, at, at + kPiece), state);
      loss = berth::cross_entropy(logits, berth::slice(bytes, 1, at + 1, at + kPiece + 1));
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      state = state.detach();
    }
  }

  const berth::NoGradScope no_grad;
  berth::nn::RecurrentState state;
  std::string text(example::kText.substr(0, kPiece));
  for (std::string unread = text; text.size() < example::kText.size(); text += unread) {
    const berth::Tensor logits = model(example::as_tensor(unread, 1), state);
    unread.assign(1, static_cast<char>(berth::argmax(berth::select(logits, 1, -1), -1).item()));
  }
  std::cout << "cross-entropy " << loss << '\n' << text << '\n';
  return loss.item() < 0.3F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

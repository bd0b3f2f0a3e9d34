// The text that the language models learn by heart.
#pragma once

#include <berth/berth.h>

namespace example {

inline constexpr std::string_view kText =
    "A ship in harbour waits for a berth. The pilot knows the depth of each, the draught of the ship and the hour of "
    "the tide, and brings her alongside where there is room for her and no more. Then the cranes begin.";

// Uint8 [rows, length].
inline berth::Tensor as_tensor(std::string_view text, int64_t rows) {
  return berth::from_bytes(std::as_bytes(std::span(text)), {rows, std::ssize(text) / rows}, berth::DType::kUInt8);
}

// Pieces of the text from random places, as [count, length].
inline berth::Tensor draw_passages(int64_t count, int64_t length, berth::Random& random) {
  std::string all;
  for (int64_t i = 0; i < count; ++i) all += kText.substr(random.below(std::ssize(kText) - length + 1), length);
  return as_tensor(all, count);
}

}  // namespace example

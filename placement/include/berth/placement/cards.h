// The machine's NVIDIA cards and who uses them. Thread-safe. Nothing here opens or claims a card, or fixes a setting.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "berth/kernels/nvml.h"

namespace berth {

enum class CardState {
  kReady,
  kFull,        // Too little is free for a context and the libraries.
  kExclusive,   // Another process holds it in exclusive mode.
  kProhibited,  // Its compute mode lets nobody in.
  kHidden,      // By CUDA_VISIBLE_DEVICES or set_visible_devices().
  kUnusable,    // CUDA does not see it for another reason.
};

// "ready", "full" and so on.
std::string_view to_string(CardState state);

struct Card : kernels::CardStatus {
  std::optional<int> index;  // In list_physical_devices("GPU").
  CardState state = CardState::kUnusable;
  std::optional<size_t> total_memory;  // CUDA's figure where `memory` is empty.
  int claims = 0;                      // Berth's processes on it, including those that are still starting.
};

struct CardSurvey {
  // Those that CUDA sees, in its order, and then the others that the driver or the PCI bus knows of.
  std::vector<Card> cards;
  std::string driver_version;          // Empty without a driver.
  std::optional<std::string> build;    // What the CUDA back end was built with, if it loads.
  std::string cuda_error;              // The cause and its fix, if CUDA sees no card.
  std::optional<std::string> warning;  // About a CUDA_VISIBLE_DEVICES that does not mean what it seems to.

  // What default_device() would try first, were it to choose now: "GPU" and an index as above, "CPU", or nothing if it
  // would throw.
  std::string default_type;
  int default_index = 0;
  std::string default_reason;
};

CardSurvey survey_cards();

}  // namespace berth

// The machine's NVIDIA cards and who uses them. Thread-safe. Nothing here opens a card.
#pragma once

#include <functional>
#include <memory>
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

// Claims no card, and fixes no setting.
CardSurvey survey_cards();

struct GpuRequest {
  int count = 1;
  // What must be free on each card, in bytes. By default this process's fraction or limit, or a quarter of the card.
  std::optional<size_t> memory;
  bool wait = false;  // For room, without a time limit. The log says for what.
};

// Claims the idlest cards that have room, and replaces this process with `command`, which sees only those cards. The
// claims last until the program has ended. Until the program has allocated its memory, other Berth
// processes count that memory as taken. Throws DeviceError if there is no room and the request does not wait, or if
// there never can be. Throws FileError if the program cannot be executed.
[[noreturn]] void run_on_gpus(std::vector<std::string> command, const GpuRequest& request);

// The memory stays claimed for as long as this lives.
using GpuReservation = std::shared_ptr<const void>;

// Waits until what a user's `device=` means has room for this process, and claims that room. That is any one card for
// "auto", which default_device() then takes, and otherwise each card that is named. The CPU always has room.
// `while_waiting` is called four times a second, and may throw.
[[nodiscard]] GpuReservation wait_for_room(std::string_view device, const std::function<void()>& while_waiting = {});

}  // namespace berth

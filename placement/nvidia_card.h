#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace berth::placement {

// Why this machine is known to have an NVIDIA card, found without its driver: "PCI device 0000:01:00.0". Empty if
// nothing says so. `root` holds sys/ and dev/.
std::optional<std::string> find_nvidia_card(const std::filesystem::path& root);

// The sentence for a card that find_nvidia_card() found and the platform could not use.
std::string unusable_card(std::string_view card, std::string_view cause);

// Why the user's environment hides every card, if it does.
std::optional<std::string> cards_hidden_by_environment();

}  // namespace berth::placement

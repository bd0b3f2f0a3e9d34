#include "nvidia_card.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <vector>

namespace berth::placement {
namespace {

namespace fs = std::filesystem;

// Sorted. A folder that is missing or unreadable is empty.
std::vector<fs::path> entries(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator it(folder, error); it != fs::directory_iterator(); it.increment(error)) {
    paths.push_back(it->path());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

std::string first_word(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

}  // namespace

std::optional<std::string> find_nvidia_card(const fs::path& root) {
  constexpr std::string_view kNvidiaVendor = "0x10de";
  constexpr std::string_view kDisplayClass = "0x03";  // NVIDIA also makes audio functions, bridges and chipsets.
  for (const fs::path& device : entries(root / "sys/bus/pci/devices")) {
    if (first_word(device / "vendor") == kNvidiaVendor && first_word(device / "class").starts_with(kDisplayClass)) {
      return "PCI device " + device.filename().string();
    }
  }
  for (const fs::path& node : entries(root / "dev")) {
    if (node.filename().string().starts_with("nvidia")) return "/dev/" + node.filename().string();
  }
  // WSL has /dev/dxg for any maker's graphics. NVIDIA's Windows driver is what supplies libcuda.
  std::error_code ignored;
  if (fs::exists(root / "dev/dxg", ignored) && fs::exists(root / "usr/lib/wsl/lib/libcuda.so.1", ignored)) {
    return "WSL's /dev/dxg";
  }
  return std::nullopt;
}

std::string unusable_card(std::string_view card, std::string_view cause) {
  return fmt::format("an NVIDIA GPU is present ({}) but cannot be used: {}", card, cause);
}

std::optional<std::string> cards_hidden_by_environment() {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (variable == nullptr) return std::nullopt;
  const std::string_view value = variable;
  // The driver stops reading at the first invalid entry.
  if (!value.empty() && value.substr(0, value.find(',')) != "-1") return std::nullopt;
  return fmt::format(R"(CUDA_VISIBLE_DEVICES="{}" hides every GPU)", value);
}

}  // namespace berth::placement

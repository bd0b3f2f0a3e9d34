// Waiting for cards that have room, and starting other programs on them.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <thread>

#include "berth/host/log.h"
#include "berth/placement/cards.h"
#include "host/memory_claims.h"
#include "host/text.h"
#include "placement/nvidia/nvidia_card.h"
#include "placement/selection/default_device.h"
#include "placement/selection/ranking.h"

namespace berth {
namespace placement {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The cards to choose from, and what is wanted of them.
struct Search {
  std::vector<Hardware*> cards;
  size_t count = 1;
  std::optional<size_t> memory;  // On each. By default Candidate::wanted.
  bool takes_leases = true;
};

struct Reserved {
  Candidate card;
  std::optional<GpuLease> lease;
  LocalSocket memory;
};

std::string name_of(const Hardware& card) {
  return card.facts.smi_index ? fmt::format("nvidia-smi's GPU {}", *card.facts.smi_index) : card.facts.uuid;
}

// Such as "2 GPUs with 40.0 GiB free on each".
std::string describe_need(const Search& search, const Candidate& example) {
  const bool is_alike = search.memory || search.cards.size() == 1 || example.hardware->settings->limit;
  const double percent = 100.0 * static_cast<double>(example.wanted) / static_cast<double>(example.total());
  const std::string room = is_alike ? format_bytes(example.wanted) : fmt::format("{:.0f}% of the memory", percent);
  if (search.count > 1) return fmt::format("{} GPUs with {} free on each", search.count, room);
  return fmt::format("{} with {} free", search.cards.size() == 1 ? name_of(*example.hardware) : "a GPU", room);
}

// `others` are the cards that have no room, of which there is at least one.
std::string describe_shortage(const Search& search, std::span<const Candidate> others) {
  const Candidate& best = *std::ranges::max_element(
      others, {}, [](const Candidate& card) { return std::pair(card.is_open_to_jobs(), card.available()); });
  std::string text = describe_need(search, best) + ": ";
  if (search.cards.size() > 1) {
    const size_t fitting = search.cards.size() - others.size();
    text += fmt::format("{} of {} {} room, and ", fitting, search.cards.size(), fitting == 1 ? "has" : "have");
  }
  text += name_of(*best.hardware);
  if (!best.is_open_to_jobs()) {
    return text +
           fmt::format(" is {}", to_string(best.state == CardState::kReady ? CardState::kExclusive : best.state));
  }
  text += fmt::format(" has {} free", format_bytes(best.available()));
  if (best.promised > 0) {
    text += fmt::format(", after {} that jobs have claimed and not yet allocated", format_bytes(best.promised));
  }
  return text;
}

// Throws if no amount of waiting would help.
void require_possible(const Search& search, const std::vector<Candidate>& cards) {
  if (cards.size() < search.count) {
    throw DeviceError(fmt::format("{} GPUs are needed, and this process sees {}", search.count, cards.size()));
  }
  // The driver keeps some of a card's total for itself.
  const auto usable = [](const Candidate& card) {
    return card.status.memory ? card.status.memory->used + card.status.memory->free : card.total();
  };
  const size_t large = std::ranges::count_if(cards, [&](const Candidate& card) { return usable(card) >= card.wanted; });
  if (large >= search.count) return;
  const Candidate& largest = *std::ranges::max_element(cards, {}, usable);
  throw DeviceError(fmt::format("there will never be {}: {} of {} are that large, and the largest has {}",
                                describe_need(search, largest), large, cards.size(), format_bytes(usable(largest))));
}

// Takes all of the cards or none, and in that case says why in `shortage`.
std::vector<Reserved> try_to_reserve(const Search& search, std::string& shortage) {
  const Registry::Locked registry;
  std::vector<Candidate> cards;
  for (Hardware* hardware : search.cards) {
    Candidate& card = cards.emplace_back(*hardware);
    card.order = cards.size();
    card.wanted = search.memory.value_or(card.wanted);
  }
  require_possible(search, cards);

  const LocalSocket lock = lock_claims();
  rank(cards);
  const auto others = std::ranges::stable_partition(cards, &Candidate::can_start_job);
  if (cards.size() - others.size() < search.count) {
    shortage = describe_shortage(search, others);
    return {};
  }
  std::vector<Reserved> reserved;
  for (const Candidate& card : std::span(cards).first(search.count)) {
    const std::string& uuid = card.hardware->facts.uuid;
    std::optional<GpuLease> lease;
    if (search.takes_leases && !card.hardware->claim) lease = GpuLease::take_any(uuid);
    reserved.push_back({card, std::move(lease), claim_memory(uuid, card.wanted)});
  }
  return reserved;
}

std::vector<Reserved> reserve(const Search& search, bool wait, const std::function<void()>& while_waiting) {
  std::string told;
  Clock::time_point told_at;
  while (true) {
    std::string shortage;
    std::vector<Reserved> reserved = try_to_reserve(search, shortage);
    if (!reserved.empty()) return reserved;
    if (!wait)
      throw DeviceError(fmt::format("there is no room now for {}. With wait=true, Berth waits for it", shortage));
    if (told.empty() || (shortage != told && Clock::now() - told_at > 1min)) {
      log(LogLevel::kInfo, "waiting for " + (told = shortage));
      told_at = Clock::now();
    }
    for (int quarter = 0; quarter < 2; ++quarter) {
      std::this_thread::sleep_for(250ms);
      if (while_waiting) while_waiting();
    }
  }
}

std::vector<Hardware*> visible_cards(Family& gpus) {
  std::vector<Hardware*> cards;
  for (const int index : gpus.visible()) cards.push_back(&gpus.hardware()[index]);
  return cards;
}

// The program may work where Berth's own CUDA back end does not, as with an older driver or without cuDNN. The driver's
// list then serves, and `listed` holds it. Only CUDA can tell which cards a CUDA_VISIBLE_DEVICES means.
std::vector<Hardware*> cards_for_a_program(std::deque<Hardware>& listed) {
  const Registry::Locked registry;
  Family& gpus = registry->family("GPU");
  const std::optional<std::string> no_card = reason_for_cpu(gpus);
  if (no_card) throw DeviceError("there is no GPU to run on: " + *no_card);
  std::vector<Hardware*> cards = visible_cards(gpus);
  if (cards.empty() && std::getenv("CUDA_VISIBLE_DEVICES") == nullptr) {
    for (const kernels::CardStatus& card : kernels::all_card_statuses()) {
      listed.push_back({.type = "GPU",
                        .facts = {.model = card.model, .uuid = card.uuid, .smi_index = card.smi_index},
                        .settings = &registry->accelerator_settings});
      cards.push_back(&listed.back());
    }
  }
  if (cards.empty()) throw DeviceError(no_gpu_problem(gpus));
  return cards;
}

// So that a mistyped name fails now, and not after hours of waiting.
void require_program(const std::string& name) {
  const auto is_program = [](const std::filesystem::path& path) {
    std::error_code ignored;
    return access(path.c_str(), X_OK) == 0 && std::filesystem::is_regular_file(path, ignored);
  };
  if (name.find('/') != std::string::npos) {
    if (!is_program(name)) throw FileError(fmt::format("{}: is not a file that you may execute", name));
    return;
  }
  const char* variable = std::getenv("PATH");
  // An empty entry means the working directory.
  const std::string path = fmt::format(":{}:", variable != nullptr ? variable : "/bin:/usr/bin");
  for (const std::string_view folder : split_text(path, ":")) {
    if (is_program(std::filesystem::path(folder) / name)) return;
  }
  if (path.find("::") != std::string::npos && is_program(name)) return;
  throw FileError(fmt::format("{}: no such program is on PATH", name));
}

// The cards that `device=` names, or those that "auto" would choose from. None if it means the CPU or an absent card.
Search search_for(std::string_view device) {
  Search search;
  if (device == "auto") {
    const Registry::Locked registry;
    if (Family& gpus = registry->family("GPU"); !reason_for_cpu(gpus)) search.cards = visible_cards(gpus);
    const auto is_open = [](const Hardware* card) { return card->backend != nullptr; };
    if (std::ranges::any_of(search.cards, is_open)) std::erase_if(search.cards, std::not_fn(is_open));
    return search;
  }
  try {
    for (const std::string& entry : split_devices(device)) {
      Hardware* card = Device(to_integer(entry) ? "gpu:" + entry : entry).state().hardware;
      if (card->type == "GPU" && std::ranges::count(search.cards, card) == 0) search.cards.push_back(card);
    }
  } catch (const DeviceError&) {
    return {};  // Opening the device reports this, or falls back to the CPU.
  }
  search.count = search.cards.size();
  // Whichever process opens a named card takes the lease.
  search.takes_leases = false;
  return search;
}

}  // namespace
}  // namespace placement

void run_on_gpus(std::vector<std::string> command, const GpuRequest& request) {
  using namespace placement;
  if (command.empty()) throw InvalidArgument("no command is given to run");
  if (request.count < 1) throw InvalidArgument(fmt::format("gpus is {}, expected 1 or more", request.count));
  if (request.memory && *request.memory < size_t{1} << 20) {
    throw InvalidArgument(fmt::format("memory is {} bytes, expected a size such as 10GiB", *request.memory));
  }
  require_program(command[0]);

  std::deque<Hardware> listed;
  const Search search{cards_for_a_program(listed), static_cast<size_t>(request.count), request.memory};
  std::vector<Reserved> reserved = reserve(search, request.wait, {});
  std::ranges::sort(reserved, {}, [](const Reserved& one) { return one.card.order; });
  std::vector<std::string> uuids;
  for (Reserved& one : reserved) {
    const Hardware& card = *one.card.hardware;
    log(LogLevel::kInfo, fmt::format("claimed {} on {} ({}){}", format_bytes(one.card.wanted), name_of(card),
                                     card.facts.model, one.card.facts()));
    // Numbers would depend on CUDA_DEVICE_ORDER, and on the cards that a container shows.
    uuids.push_back(card.facts.uuid);
    if (one.lease) one.lease->keep_across_exec();
    one.memory.keep_across_exec();
  }
  setenv("CUDA_VISIBLE_DEVICES", fmt::format("{}", fmt::join(uuids, ",")).c_str(), /*overwrite=*/1);

  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  std::fflush(nullptr);
  execvp(arguments[0], arguments.data());
  throw FileError(fmt::format("{}: cannot be executed: {}", command[0], std::strerror(errno)));
}

GpuReservation wait_for_room(std::string_view device, const std::function<void()>& while_waiting) {
  using namespace placement;
  const Search search = search_for(device);
  if (search.cards.empty()) return {};
  auto reserved = std::make_shared<std::vector<Reserved>>(reserve(search, /*wait=*/true, while_waiting));
  const Registry::Locked registry;
  for (Reserved& one : *reserved) {
    // The lease makes this card the default device.
    if (one.lease) one.card.hardware->claim = std::exchange(one.lease, std::nullopt);
  }
  return reserved;
}

}  // namespace berth

#include "kernels/cuda/graph/schedule.h"

#include <algorithm>
#include <array>

#include "kernels/cuda/graph/accesses.h"

namespace berth::kernels::cuda {
namespace {

// Commands that run aside have this stream to themselves.
constexpr int kSideStream = 1;
// A command follows all that are further back than this, which keeps the time to schedule a graph linear.
constexpr size_t kWindow = 96;
constexpr uintptr_t kScratchAlignment = 256;

struct Item {
  std::optional<std::vector<Access>> accesses;
  bool aside = false;
  int joins = 0;  // Before it.

  bool touches(const Access& range) const {
    return std::ranges::any_of(*accesses, [&](const Access& own) { return own.overlaps(range); });
  }
};

// Both have accesses.
bool conflict(const Item& a, const Item& b) {
  return std::ranges::any_of(*a.accesses, [&](const Access& first) {
    return std::ranges::any_of(*b.accesses, [&](const Access& second) {
      return (first.kind != Access::kRead || second.kind != Access::kRead) && first.overlaps(second);
    });
  });
}

bool must_follow(const Item& later, const Item& earlier) {
  if (later.accesses && earlier.accesses) return conflict(later, earlier);
  return !earlier.aside || later.aside || later.joins != earlier.joins;
}

// The allocator gives the same scratch memory to one kernel after another, which would put them all in a chain. So a
// kernel borrows the memory that a kernel which follows it anyway is about to overwrite. That holds nothing of value if
// no command touches it in between. This gives null if there is none.
std::byte* find_dead_memory(std::span<const Item> items, size_t bytes) {
  for (size_t later = 1; later < std::min(items.size(), kWindow) && items[later].accesses; ++later) {
    if (!conflict(items.front(), items[later])) continue;
    const std::vector<Access>& accesses = *items[later].accesses;
    for (const Access& whole : accesses) {
      if (whole.kind != Access::kOverwrite || whole.bytes < bytes) continue;
      const Access range{Access::kOverwrite, whole.data, bytes};
      const auto is_other_use = [&](const Access& other) { return &other != &whole && other.overlaps(range); };
      const auto touches = [&](const Item& item) { return item.touches(range); };
      if (reinterpret_cast<uintptr_t>(range.data) % kScratchAlignment == 0 &&
          std::ranges::none_of(accesses, is_other_use) && std::ranges::none_of(items.first(later), touches)) {
        return range.data;
      }
    }
  }
  return nullptr;
}

void place_scratch(std::vector<Item>& items, std::vector<GraphNode>& nodes) {
  // Until its join, a command that runs aside and has no accesses may be reading anything.
  int unsafe_joins = -1;
  for (size_t i = 0; i < items.size(); ++i) {
    Item& item = items[i];
    std::span<std::byte>& scratch = nodes[i].scratch;
    if (!item.accesses && item.aside) unsafe_joins = item.joins;
    if (!item.accesses || scratch.empty()) continue;
    if (!item.aside && item.joins != unsafe_joins) {
      if (std::byte* dead = find_dead_memory(std::span(items).subspan(i), scratch.size()))
        scratch = {dead, scratch.size()};
    }
    item.accesses->push_back({Access::kOverwrite, scratch.data(), scratch.size()});
  }
}

// For each stream, one more than the index of a node on it, or zero for none.
using Progress = std::array<size_t, kGraphStreams>;

void merge(Progress& into, const Progress& other) {
  for (size_t stream = 0; stream < into.size(); ++stream) into[stream] = std::max(into[stream], other[stream]);
}

// A stream whose last node must end first anyway adds no wait. Of those, the latest continues a chain. If there is
// none, the one that has been left alone the longest is the likeliest to be idle.
int choose_stream(const Progress& ends, const Progress& needed) {
  const auto rank = [&](int stream) {
    const auto end = static_cast<int64_t>(ends[stream]);
    return ends[stream] <= needed[stream] ? std::pair(1, end) : std::pair(0, -end);
  };
  int best = 0;
  for (int stream = 1; stream < kGraphStreams; ++stream) {
    if (stream != kSideStream && rank(stream) > rank(best)) best = stream;
  }
  return best;
}

void assign_streams(const std::vector<Item>& items, std::vector<GraphNode>& nodes) {
  std::vector<Progress> reached(items.size());  // Once each node has ended.
  Progress ends{};
  Progress beyond{};  // The streams' last nodes before the window.
  for (size_t i = 0; i < items.size(); ++i) {
    // Going back, each node is listed unless one that is already listed follows it.
    std::vector<size_t> before;
    Progress needed{};
    const auto follow = [&](size_t j) {
      before.push_back(j);
      merge(needed, reached[j]);
    };
    const auto is_open = [&](size_t j) { return needed[nodes[j].stream] <= j; };
    for (size_t j = i; j-- > i - std::min(i, kWindow);) {
      if (is_open(j) && must_follow(items[i], items[j])) follow(j);
    }
    for (const size_t end : beyond) {
      if (end > 0 && is_open(end - 1)) follow(end - 1);
    }

    GraphNode& node = nodes[i];
    node.stream = items[i].aside ? kSideStream : choose_stream(ends, needed);
    const Progress known = ends[node.stream] > 0 ? reached[ends[node.stream] - 1] : Progress();
    for (const size_t j : before) {
      if (known[nodes[j].stream] > j) continue;
      node.waits.push_back(j);
      nodes[j].is_awaited = true;
    }
    merge(needed, known);
    ends[node.stream] = needed[node.stream] = i + 1;
    reached[i] = needed;
    if (i >= kWindow) beyond[nodes[i - kWindow].stream] = i - kWindow + 1;
  }
}

}  // namespace

std::vector<GraphNode> schedule(std::span<const Command> commands, bool branches) {
  std::vector<Item> items;
  std::vector<GraphNode> nodes;
  int joins = 0;
  for (const auto& [kernel, scratch, aside] : commands) {
    if (kernel == nullptr) {
      ++joins;
      continue;
    }
    items.push_back({branches ? accesses_of(*kernel) : std::nullopt, aside, joins});
    nodes.push_back({kernel, scratch});
  }
  place_scratch(items, nodes);
  assign_streams(items, nodes);
  return nodes;
}

}  // namespace berth::kernels::cuda

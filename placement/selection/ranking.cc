#include "placement/selection/ranking.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "berth/host/bytes.h"
#include "host/memory_claims.h"
#include "placement/memory_budget.h"

namespace berth::placement {
namespace {

constexpr size_t kGiB = size_t{1} << 30;
// Loads are compared in steps of this many percent. A card with less load than one step counts as idle.
constexpr int kLoadStep = 10;

int computing_processes(const kernels::CardStatus& status) {
  return static_cast<int>(std::count_if(status.processes.begin(), status.processes.end(),
                                        [](const auto& process) { return process.computes; }));
}

CardState state_of(const Hardware& card, const kernels::CardStatus& status) {
  if (card.backend != nullptr) return CardState::kReady;
  if (status.mode == kernels::ComputeMode::kProhibited) return CardState::kProhibited;
  if (status.mode == kernels::ComputeMode::kExclusive && computing_processes(status) > 0) return CardState::kExclusive;
  return status.memory && status.memory->free < kGiB ? CardState::kFull : CardState::kReady;
}

// Every claim counts as a job, since the reported load lags behind a job's start. Other compute processes count unless
// the card is idle. Load with no visible process counts as one job, since a container may hide the process.
int count_jobs(const Candidate& card, const std::vector<MemoryClaim>& memory) {
  if (card.status.load.value_or(100) < kLoadStep) return card.claims.taken;
  int jobs = card.claims.taken;
  for (const kernels::CardProcess& process : card.status.processes) {
    // `berth run` holds the lease for all of its program's processes.
    const auto is_its_job = [&](const MemoryClaim& claim) { return descends_from(process.pid, claim.pid); };
    if (process.computes && !has_claim(card.claims.uuid, process.pid) && std::ranges::none_of(memory, is_its_job))
      ++jobs;
  }
  return std::max(jobs, card.status.load ? 1 : 0);
}

// A claim that this process or one of its ancestors made is there for this process to use.
size_t promised_memory(const Candidate& card, const std::vector<MemoryClaim>& memory) {
  size_t promised = 0;
  for (const MemoryClaim& claim : memory) {
    if (descends_from(getpid(), claim.pid)) continue;
    size_t allocated = 0;
    for (const kernels::CardProcess& process : card.status.processes) {
      if (descends_from(process.pid, claim.pid)) allocated += process.bytes.value_or(0);
    }
    promised += claim.bytes - std::min(claim.bytes, allocated);
  }
  return promised;
}

size_t wanted_memory(const Hardware& card, size_t total) {
  const MemorySettings& settings = *card.settings;
  if (!settings.fraction && !settings.limit) return total / 4;
  if (!settings.fraction && *settings.limit > total) return *settings.limit;
  // Ask for at most 90% of a card that is large enough, since no card is ever wholly free.
  return std::min(process_budget(settings, total), total / 10 * 9);
}

// The sort key of a card. The lowest is the best.
auto standing(const Candidate& card) {
  const kernels::CardStatus& status = card.status;
  const auto free_gib = static_cast<int64_t>(status.memory ? card.available() / kGiB : 0);
  return std::tuple(card.hardware->backend == nullptr, !card.hardware->claim, card.state, !card.has_room(), card.jobs,
                    card.claims.taken, status.load.value_or(0) / kLoadStep, computing_processes(status), -free_gib,
                    card.order);
}

}  // namespace

Candidate::Candidate(Hardware& card)
    : hardware(&card),
      status(kernels::card_status(card.facts.uuid)),
      state(state_of(card, status)),
      wanted(wanted_memory(card, total())) {}

size_t Candidate::total() const { return status.memory ? status.memory->total : hardware->facts.total_memory; }

size_t Candidate::available() const {
  size_t free = status.memory ? status.memory->free : total();
  for (const kernels::CardProcess& process : status.processes) {
    if (process.pid == getpid()) free += process.bytes.value_or(0);
  }
  return free - std::min(free, promised);
}

bool Candidate::is_open_to_jobs() const {
  return state == CardState::kReady && (status.mode != kernels::ComputeMode::kExclusive || claims.taken == 0);
}

bool Candidate::has_room() const { return hardware->backend != nullptr || hardware->claim || available() >= wanted; }

std::string Candidate::facts() const {
  std::string text;
  const auto add = [&](const std::string& fact) { text += (text.empty() ? ": " : ", ") + fact; };
  if (status.load) add(fmt::format("{}% load", *status.load));
  if (status.memory) add(format_bytes(available()) + " free");
  if (jobs > 0) add(fmt::format("{} other job{}", jobs, jobs == 1 ? "" : "s"));
  return text;
}

std::string Candidate::reason(size_t among) const {
  if (hardware->backend != nullptr) return "this process already uses it";
  if (state != CardState::kReady) return fmt::format("no GPU is ready, and it is the best of {}{}", among, facts());
  if (among == 1) return "it is the only GPU" + facts();
  return fmt::format("it is the idlest usable GPU of {}{}{}", among, has_room() ? "" : ", though none has room",
                     facts());
}

std::vector<Candidate> candidates_of(Family& gpus) {
  std::vector<Candidate> candidates;
  for (const int index : gpus.visible()) {
    candidates.emplace_back(gpus.hardware()[index]);
    candidates.back().order = candidates.size();
  }
  return candidates;
}

void rank(std::vector<Candidate>& candidates) {
  for (Candidate& card : candidates) {
    const std::string& uuid = card.hardware->facts.uuid;
    const std::vector<MemoryClaim> memory = memory_claims(uuid);
    card.claims = count_claims(uuid);
    if (card.claims.taken > 0 && (card.hardware->claim || inherited_lease(uuid))) --card.claims.taken;
    card.jobs = count_jobs(card, memory);
    card.promised = promised_memory(card, memory);
  }
  std::sort(candidates.begin(), candidates.end(),
            [](const Candidate& a, const Candidate& b) { return standing(a) < standing(b); });
}

void claim_best(std::vector<Candidate>& candidates) {
  for (int attempt = 0; attempt < kMaxClaimAttempts; ++attempt) {
    rank(candidates);
    std::optional<GpuLease>& claim = candidates[0].hardware->claim;
    if (!claim) claim = GpuLease::take(candidates[0].claims);
    if (claim) return;
  }
}

}  // namespace berth::placement

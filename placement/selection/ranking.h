// Ranks the cards, to find the idlest. The caller holds the registry's lock.
#pragma once

#include "berth/placement/cards.h"
#include "placement/registry.h"

namespace berth::placement {

// A visible card, with the driver's status of it at the time of construction.
struct Candidate {
  explicit Candidate(Hardware& card);

  size_t total() const;
  // The free memory that is not promised, and what this process already holds.
  size_t available() const;
  // Whether a new process could open the card.
  bool is_open_to_jobs() const;
  bool can_start_job() const { return is_open_to_jobs() && available() >= wanted; }
  // Whether that much is available, or this process has already taken the card.
  bool has_room() const;
  // Such as ": 0% load, 79.2 GiB free". Empty if nothing is known.
  std::string facts() const;
  // Explains why rank() put this card first among `among` cards.
  std::string reason(size_t among) const;

  Hardware* hardware;
  kernels::CardStatus status;
  CardState state;
  size_t wanted;     // The process's limit or, if there is no limit, a quarter of the card.
  size_t order = 0;  // Among the visible cards. It breaks ties.
  // Set by rank().
  ClaimCount claims;    // Without this process's own lease.
  size_t promised = 0;  // The memory that other jobs have claimed and not yet allocated.
  int jobs = 0;
};

std::vector<Candidate> candidates_of(Family& gpus);

// Counts each card's claims again, and sorts the best card first.
void rank(std::vector<Candidate>& candidates);

// Ranks the cards and claims the best. If another process claims that card first, it ranks them again.
void claim_best(std::vector<Candidate>& candidates);

}  // namespace berth::placement

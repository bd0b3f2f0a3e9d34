#include "kernels/cuda/malloc/card_source.h"

#include <algorithm>

#include "kernels/cuda/device/device_memory.h"
#include "kernels/cuda/device/driver.h"

namespace berth::kernels::cuda {
namespace {

constexpr Stream kNamedTogether{UINTPTR_MAX};
// Beyond this many slots, a new stream waits for an idle slot's last holder and takes that slot.
constexpr size_t kAmpleSlots = 64;

Stream as_stream(cudaStream_t stream) { return Stream{reinterpret_cast<uintptr_t>(stream)}; }

}  // namespace

class CardSource::Events final : public Fence {
 public:
  Events(const CardSource& source, std::vector<std::shared_ptr<Fence>> events)
      : source_(source), events_(std::move(events)) {}

  bool reached() override {
    return std::all_of(events_.begin(), events_.end(), [](const auto& event) { return event->reached(); });
  }
  void hold_back(Stream slot) override {
    for (const auto& event : events_) event->hold_back(as_stream(source_.slots_[static_cast<size_t>(slot)].stream));
  }

 private:
  const CardSource& source_;
  std::vector<std::shared_ptr<Fence>> events_;
};

CardSource::CardSource(int ordinal, OpenCards& cards)
    : ordinal_(ordinal), cards_(cards), context_(ordinal), memory_(make_device_memory(ordinal, nullptr)) {
  // Enabling peer access, as frameworks do before a copy between cards, does not cover mapped pages.
  for (const CardSource* other : cards.sources) {
    if (!can_access_peer(ordinal, other->ordinal_) || !can_access_peer(other->ordinal_, ordinal)) {
      throw InvalidArgument(
          fmt::format("GPUs {} and {} cannot access each other's memory, so one process cannot use Berth's allocator "
                      "on both. Start a process for each",
                      other->ordinal_, ordinal));
    }
    for (const auto& [address, bytes] : other->mappings_) other->allow_access(ordinal, address, bytes);
  }
}

Stream CardSource::take_slot(cudaStream_t stream) {
  const size_t index = stream == nullptr ? 0 : find_slot(stream);
  Slot& slot = slots_[index];
  // Even for the same handle, since the driver may have given that to a new stream.
  if (slot.last_work != nullptr) slot.last_work->hold_back(as_stream(stream));
  slot = {.stream = stream, .blocks = slot.blocks + 1};
  return Stream{index};
}

size_t CardSource::find_slot(cudaStream_t stream) {
  const auto first = [&](const auto& matches) -> size_t {
    const auto is_usable_match = [&](const Slot& slot) { return !slot.needs_full_wait && matches(slot); };
    return std::find_if(slots_.begin(), slots_.end(), is_usable_match) - slots_.begin();
  };
  size_t index = first([&](const Slot& slot) { return slot.stream == stream && slot.blocks > 0; });
  if (index == slots_.size()) index = first([&](const Slot& slot) { return slot.stream == stream; });
  if (index == slots_.size()) {
    index = first([&](const Slot& slot) {
      return slot.blocks == 0 && (slots_.size() >= kAmpleSlots || !slot.last_work || slot.last_work->reached());
    });
  }
  if (index == slots_.size()) slots_.emplace_back();
  return index;
}

void CardSource::leave_slot(Stream slot) noexcept {
  Slot& left = slots_[static_cast<size_t>(slot)];
  if (--left.blocks > 0) return;
  try {
    left.last_work = record(left.stream);
  } catch (const std::exception&) {
    left.needs_full_wait = true;
  }
}

Stream CardSource::all_of(std::span<const cudaStream_t> streams) noexcept {
  named_together_ = streams;
  return kNamedTogether;
}

bool CardSource::is_capturing(cudaStream_t stream) const {
  if (stream == nullptr) return false;
  const Context::Scope scope(context_);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "query a stream");
  return status != cudaStreamCaptureStatusNone;
}

void* CardSource::map(void* address, size_t bytes) {
  void* mapped = memory_->map(address, bytes);
  if (mapped == nullptr || address == nullptr) return mapped;
  try {
    mappings_.emplace(address, bytes);
    for (const CardSource* other : cards_.sources) {
      if (other != this) allow_access(other->ordinal_, address, bytes);
    }
  } catch (...) {
    unmap(address, bytes);
    throw;
  }
  return mapped;
}

void CardSource::unmap(void* address, size_t bytes) noexcept {
  mappings_.erase(address);
  memory_->unmap(address, bytes);
}

std::unique_ptr<Fence> CardSource::fence(Stream slot) {
  if (slot == kNamedTogether) return std::make_unique<Events>(*this, record_on_any_card(named_together_));
  const Slot& lender = slots_[static_cast<size_t>(slot)];
  if (lender.needs_full_wait) synchronize();
  const std::shared_ptr<Fence> event = lender.blocks > 0 ? record(lender.stream) : lender.last_work;
  return event != nullptr ? std::make_unique<Events>(*this, std::vector{event}) : nullptr;
}

void CardSource::synchronize() {
  if (cards_.captures > 0) throw CaptureConflict();
  for (const CardSource* card : cards_.sources) card->memory_->synchronize();
  for (Slot& slot : slots_) slot = {.stream = slot.stream, .blocks = slot.blocks};
}

std::shared_ptr<Fence> CardSource::record(cudaStream_t stream) const {
  if (cards_.captures > 0 || is_capturing(stream)) throw CaptureConflict();
  return memory_->fence(as_stream(stream));
}

// An event must be made on its stream's card, which the handle does not tell. The null handle is on every card.
std::vector<std::shared_ptr<Fence>> CardSource::record_on_any_card(std::span<const cudaStream_t> streams) const {
  std::vector<std::shared_ptr<Fence>> events;
  for (cudaStream_t stream : streams) {
    const size_t before = events.size();
    for (const CardSource* card : cards_.sources) {
      try {
        if (stream == nullptr || events.size() == before) events.push_back(card->record(stream));
      } catch (const DeviceError&) {
        if (stream == nullptr || card == cards_.sources.back()) throw;
      }
    }
  }
  return events;
}

void CardSource::allow_access(int peer, void* address, size_t bytes) const {
  static const auto set_access = driver_function<PFN_cuMemSetAccess_v10020>("cuMemSetAccess");
  const Context::Scope scope(context_);
  CUmemAccessDesc access{.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = peer;
  check_driver(set_access(reinterpret_cast<CUdeviceptr>(address), bytes, &access, 1), "share memory between two GPUs");
}

}  // namespace berth::kernels::cuda

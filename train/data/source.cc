#include "train/data/source.h"

#include <fmt/core.h>

#include <algorithm>

#include "berth/host/log.h"
#include "berth/train/any_pipeline.h"
#include "host/divide_up.h"

namespace berth {
namespace {

// Two sources are alike if one function made them, with the same count and these many items in common.
constexpr int64_t kComparedItems = 16;
constexpr size_t kMaxRemembered = 1 << 16;
// Making a seeded source twice is how one checks that it repeats. A third time is more likely a loop over epochs.
constexpr uint32_t kRepeatsBeforeWarning = 2;

}  // namespace

struct PipelineSource::Destroyed {
  std::mutex mutex;
  std::map<uint64_t, Epochs> chains;
};

std::shared_ptr<PipelineSource::Destroyed>& PipelineSource::this_threads() {
  thread_local auto destroyed = std::make_shared<Destroyed>();
  return destroyed;
}

void PipelineSource::forget_destroyed() { this_threads() = std::make_shared<Destroyed>(); }

PipelineSource::PipelineSource(const std::type_info& kind, int64_t count, std::function<std::string(int64_t)> name,
                               std::function<uint64_t(int64_t)> hash)
    : kind_(kind), count_(count), name_(std::move(name)), hash_(std::move(hash)) {}

PipelineSource::~PipelineSource() {
  const std::lock_guard lock(destroyed_->mutex);
  for (const auto& [chain, own] : chains_) {
    if (!own.key) continue;
    if (destroyed_->chains.size() == kMaxRemembered) destroyed_->chains.erase(destroyed_->chains.begin());
    Epochs& kept = destroyed_->chains[*own.key];
    kept = {std::max(kept.next, own.next), own.earlier_sources + 1};
  }
}

std::string PipelineSource::name(int64_t sample) const {
  return name_ ? name_(sample) : fmt::format("sample {}", sample);
}

uint64_t PipelineSource::fingerprint(int64_t most) const {
  if (!hash_) return 0;
  const int64_t step = count_ <= most ? 1 : divide_up(count_, most);
  uint64_t all = 1;
  // As text, since a CRC of the items' own CRCs could cancel.
  for (int64_t i = 0; i < count_; i += step) all = collation::hash_item(std::to_string(hash_(i)), all);
  return all;
}

uint32_t PipelineSource::begin_epoch(const std::string& chain, Seeding seeding) {
  const std::lock_guard lock(mutex_);
  Epochs& own = chains_[chain];
  if (own.next > 0 || seeding == Seeding::kNone) return own.next++;

  own.key = collation::hash_item(fmt::format("{} {} {} {} {}", kind_.name(), count_, fingerprint(kComparedItems), chain,
                                             seeding == Seeding::kGiven));
  std::unique_lock others_lock(destroyed_->mutex);
  const auto found = destroyed_->chains.find(*own.key);
  const Epochs earlier = found != destroyed_->chains.end() ? found->second : Epochs();
  others_lock.unlock();
  own.earlier_sources = earlier.earlier_sources;
  if (seeding == Seeding::kDefault) {
    own.next = earlier.next;
  } else if (own.earlier_sources == kRepeatsBeforeWarning) {
    log(LogLevel::kWarning,
        "a pipeline with a seed is made anew again and again, and repeats the order of epoch 0 each time. For new "
        "orders, make its source once or leave out the seed. To say that you want one order, add epoch(0)");
  }
  return own.next++;
}

}  // namespace berth

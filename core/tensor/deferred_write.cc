#include "core/tensor/deferred_write.h"

#include <algorithm>
#include <utility>

#include "berth/runtime/aside.h"

namespace berth {
namespace {

thread_local bool is_reading = false;

// Guards every storage's lists. No write runs, and none is destroyed, while it is held.
std::mutex& lists_mutex() {
  static auto& mutex = *new std::mutex;  // Never destroyed, as tensors may be globals.
  return mutex;
}

bool may_defer(const Tensor& out, std::span<const Tensor> inputs) {
  Storage& storage = *out.impl().storage;
  // Code that has an address may read or write there unseen.
  const auto is_safe = [&](const Tensor& x) {
    return !x.defined() || (!x.impl().storage->is_exposed() && x.impl().storage.get() != &storage);
  };
  return !Aside::is_issuing() && !storage.is_exposed() && !storage.deferred().is_forbidden &&
         std::all_of(inputs.begin(), inputs.end(), is_safe);
}

}  // namespace

ReadingScope::ReadingScope() : was_reading_(std::exchange(is_reading, true)) {}

ReadingScope::~ReadingScope() { is_reading = was_reading_; }

DeferredWrite::DeferredWrite(const Tensor& out, Write write)
    : storage_(out.impl().storage),
      offset_(out.impl().offset),
      shape_(out.shape()),
      strides_(out.strides()),
      dtype_(out.dtype()),
      footprint_(footprint(out)),
      write_(std::move(write)) {}

std::shared_ptr<DeferredWrite> DeferredWrite::defer(const Tensor& out, std::span<const Tensor> inputs, Write write,
                                                    std::shared_ptr<const Offer> offer, bool reads_beside) {
  const ReadingScope reading;
  if (!may_defer(out, inputs)) {
    write(out);
    return nullptr;
  }
  // So deferred writes never form a chain.
  for (const Tensor& x : inputs) {
    if (x.defined()) will_use(x, Need::kAddress);
  }

  auto deferred = std::make_shared<DeferredWrite>(out, std::move(write));
  deferred->offer_ = std::move(offer);
  const std::lock_guard lock(lists_mutex());
  Storage::Deferred& own = out.impl().storage->deferred();
  own.writers.push_back(deferred);
  if (reads_beside) own.readers.push_back(deferred);
  own.has_any = true;
  for (const Tensor& x : inputs) {
    if (!x.defined()) continue;
    Storage::Deferred& read = x.impl().storage->deferred();
    read.readers.push_back(deferred);
    read.has_any = true;
  }
  return deferred;
}

DeferredWrite::Found<DeferredWrite::Offer> DeferredWrite::find_any(const Tensor& x) {
  const TensorImpl& impl = x.impl();
  std::shared_ptr<DeferredWrite> found;
  {
    const std::lock_guard lock(lists_mutex());
    for (const std::shared_ptr<DeferredWrite>& writer : impl.storage->deferred().writers) {
      if (!writer->is_pending() || writer->strides_ != impl.strides || writer->dtype_ != impl.dtype) continue;
      Shape shape = writer->shape_;
      const bool has_slices = x.rank() > 0 && impl.strides[-1] == 1;
      const int64_t spare = has_slices ? std::exchange(shape[-1], cols(x)) - cols(x) : 0;
      const int64_t first = impl.offset - writer->offset_;
      if (shape == impl.shape && first >= 0 && first <= spare) found = writer;
    }
  }
  if (!found) return {};
  const std::lock_guard lock(found->mutex_);
  return {found, found->offer_};
}

void DeferredWrite::write_with(const Write& write) {
  std::shared_ptr<Storage> storage = storage_.lock();
  if (!storage) return;
  const Tensor out(std::make_shared<TensorImpl>(std::move(storage), offset_, shape_, strides_, dtype_));
  out.impl().is_internal = true;
  const ReadingScope reading;
  is_running_ = true;
  const std::unique_ptr<bool, void (*)(bool*)> running(&is_running_, [](bool* flag) { *flag = false; });
  write(out);
}

void DeferredWrite::run(bool is_overwritten) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Storage> storage = storage_.lock();
  if (!is_pending_ || is_running_ || !storage) return;
  const Aside* aside = Aside::issuing_on(storage->device());
  if (aside == nullptr || aside != written_aside_) write_with(write_);
  written_aside_ = aside;
  if (aside != nullptr && !is_overwritten) return;
  is_pending_ = false;
  write_ = nullptr;
  offer_ = nullptr;
}

bool DeferredWrite::replace(const Write& write) {
  const std::lock_guard lock(mutex_);
  if (!is_pending_ || written_aside_ != nullptr || Aside::is_issuing()) return false;
  write_with(write);
  is_pending_ = false;
  write_ = nullptr;
  offer_ = nullptr;
  return true;
}

void run_deferred_writes(const Tensor& x, Need need) {
  Storage::Deferred& lists = x.impl().storage->deferred();
  const bool may_change = need == Need::kWrite || !is_reading;
  const Footprint bytes = footprint(x);
  // Declared before the lock, so that they let go after it.
  std::vector<std::shared_ptr<DeferredWrite>> due;
  std::vector<std::shared_ptr<DeferredWrite>> seen;
  {
    const std::lock_guard lock(lists_mutex());
    std::erase_if(lists.writers, [&](const std::shared_ptr<DeferredWrite>& writer) {
      const bool is_pending = writer->is_pending();
      (is_pending && writer->footprint_.overlaps(bytes) ? due : seen).push_back(writer);
      return !is_pending;
    });
    std::erase_if(lists.readers, [&](const std::weak_ptr<DeferredWrite>& entry) {
      std::shared_ptr<DeferredWrite> reader = entry.lock();
      const bool is_pending = reader && reader->is_pending();
      (is_pending && may_change ? due : seen).push_back(std::move(reader));
      return !is_pending;
    });
    lists.has_any = !lists.writers.empty() || !lists.readers.empty();
  }
  for (const auto& write : due) write->run(need == Need::kWrite);
}

}  // namespace berth

// Results that are written only when something needs their memory. That lets the next op do the work itself, in a fused
// kernel, and the result may then never be written at all.
//
// No program can tell. buffer() and note_write() first run the deferred writes that overlap their tensor, and also
// those that read its storage, since the caller may be about to change it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <span>

#include "core/tensor/tensor_impl.h"

namespace berth {

class Aside;

// The storage of its result owns it. Thread-safe.
class DeferredWrite {
 public:
  using Write = std::function<void(const Tensor& out)>;

  // What an op tells the next one, so that it can do the work. It is let go once the result has been written.
  struct Offer {
    virtual ~Offer() = default;
  };
  template <class T>
  struct Found {
    std::shared_ptr<DeferredWrite> write;
    std::shared_ptr<const T> offer;
  };

  // `write` fills `out` from `inputs`, which it keeps alive. It must not hold `out`. Undefined inputs are passed over.
  // Where deferring would not be safe, this writes at once and returns null. With `reads_beside`, it also reads other
  // channels of out's storage, which it reaches through `out`.
  static std::shared_ptr<DeferredWrite> defer(const Tensor& out, std::span<const Tensor> inputs, Write write,
                                              std::shared_ptr<const Offer> offer = nullptr, bool reads_beside = false);
  // The pending write of exactly the elements of `x`, and its offer. The offer is null unless there is one of type T.
  template <class T>
  static Found<T> find(const Tensor& x) {
    Found<T> found = find_around<T>(x);
    return found.write && found.write->shape_ == x.shape() ? found : Found<T>();
  }
  // The same for one whose result has `x` as a slice of its channels, or as all of them.
  template <class T>
  static Found<T> find_around(const Tensor& x) {
    if (!x.impl().storage->deferred().has_any) return {};
    auto [write, offer] = find_any(x);
    return {std::move(write), std::dynamic_pointer_cast<const T>(offer)};
  }

  // For defer() alone.
  DeferredWrite(const Tensor& out, Write write);

  bool is_pending() const { return is_pending_; }
  // Runs `write` in place of the deferred one. False if that has already run.
  bool replace(const Write& write);

 private:
  friend void run_deferred_writes(const Tensor& x, Need need);

  static Found<Offer> find_any(const Tensor& x);

  void run(bool is_overwritten);
  void write_with(const Write& write);

  std::weak_ptr<Storage> storage_;
  int64_t offset_;
  Shape shape_;
  Shape strides_;
  DType dtype_;
  Footprint footprint_;

  std::recursive_mutex mutex_;
  Write write_;
  std::shared_ptr<const Offer> offer_;
  std::atomic<bool> is_pending_ = true;
  bool is_running_ = false;
  // The side stream's work that it last ran in. Other streams do not wait for that, so it is still pending for them.
  const Aside* written_aside_ = nullptr;
};

// While one lives, this thread changes only memory that is new or has had its note_write(). So buffer() leaves the
// deferred writes that read a tensor's storage pending.
class ReadingScope {
 public:
  ReadingScope();
  ~ReadingScope();
  ReadingScope(const ReadingScope&) = delete;
  ReadingScope& operator=(const ReadingScope&) = delete;

 private:
  bool was_reading_;
};

}  // namespace berth

#include "runtime/launch_queue.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "kernels/tuning.h"
#include "placement/registry.h"

namespace berth::runtime {
namespace {

// A call's first commands go out early, so that an idle device has work while the host prepares the rest.
constexpr size_t kFirstBatchSize = 32;
constexpr size_t kBatchGrowth = 4;
// How long another thread lets a call hold the device. It cannot wait for ever, since the call may be waiting for it.
constexpr std::chrono::milliseconds kMaxWait{10};

constexpr std::string_view kNew = "it has not yet issued these kernels with these arguments twice";
constexpr std::string_view kTuning = "kernels were being loaded or tuned";
constexpr std::string_view kInterrupted = "another thread needed the device";

std::atomic<uint64_t> graph_generation = 0;

}  // namespace

// The commands that are held for one device. They are all from one LaunchQueue, the owner.
class DeviceQueue final : public placement::HeldWork {
 public:
  using Lock = std::unique_lock<std::mutex>;

  explicit DeviceQueue(const Device& device) : state_(device.state()), backend_(device.backend()) {}

  // Never destroyed, like the device.
  static DeviceQueue& of(const Device& device) {
    static std::mutex mutex;
    static auto& queues = *new std::map<const Device::State*, DeviceQueue>;
    const std::lock_guard lock(mutex);
    return queues.try_emplace(&device.state(), device).first->second;
  }

  void issue(bool may_wait) override {
    Lock lock(mutex_);
    if (may_wait && owner_ != nullptr && owner_thread_ != std::this_thread::get_id()) {
      const uint64_t seen = batches_;
      if (issued_.wait_for(lock, kMaxWait, [&] { return batches_ != seen; })) return;
    }
    flush();
  }

  Lock lock() { return Lock(mutex_); }

  // Locks, once nothing is held but for `queue`.
  Lock lock_for(const LaunchQueue& queue) {
    Lock lock(mutex_);
    const auto is_free = [&] { return owner_ == nullptr || owner_ == &queue; };
    if (!is_free() && !issued_.wait_for(lock, kMaxWait, is_free)) flush();
    return lock;
  }

  // The members from here on need the lock.
  bool is_owned_by(const LaunchQueue& queue) const { return owner_ == &queue; }

  void add(LaunchQueue& queue, const kernels::Command& command) {
    queue.mix(held_.add(command));
    if (owner_ == nullptr) {
      owner_ = &queue;
      owner_thread_ = std::this_thread::get_id();
      state_.held.store(this, std::memory_order_release);
    }
    has_forked_ = command.kernel != nullptr && (has_forked_ || command.aside);
    // A graph that ended before a join would have to wait for the side stream too early.
    if (held_.size() < queue.batch_size_ || has_forked_) return;
    queue.batch_size_ *= kBatchGrowth;
    flush();
  }

  // A failure is thrown here, and again as the owner's call ends, since the commands after it are lost.
  void flush() {
    if (owner_ == nullptr) return;
    LaunchQueue& queue = *owner_;
    try {
      // A kernel that was held is not due for tuning, and has no memory for it.
      const kernels::TrainingScope no_tuning(false);
      if (owner_thread_ == std::this_thread::get_id()) {
        play(queue.cache_.record(queue.key_, held_), queue.outcome_);
      } else {
        queue.was_interrupted_ = true;
        queue.outcome_.obstacle = kInterrupted;
        issue_each(held_, 0, held_.size(), queue.outcome_);
      }
    } catch (...) {
      if (!queue.outcome_.failure) queue.outcome_.failure = std::current_exception();
      release();
      // A join may be among the lost commands, and the memory that it protects has been freed.
      join();
      throw;
    }
    release();
  }

  void issue_one(const kernels::Command& command, CallOutcome& outcome) {
    if (command.kernel == nullptr) return join();
    needs_join_ |= command.aside;
    ++outcome.launches;
    kernels::issue(backend_, command);
  }

 private:
  void release() {
    held_.clear();
    has_forked_ = false;
    owner_ = nullptr;
    state_.held.store(nullptr, std::memory_order_release);
    ++batches_;
    issued_.notify_all();
  }

  void join() {
    if (std::exchange(needs_join_, false)) backend_.join();
  }

  void issue_each(CommandList& commands, size_t begin, size_t end, CallOutcome& outcome) {
    for (size_t i = begin; i < end; ++i) issue_one(commands.at(i), outcome);
  }

  void play(Recording& recording, CallOutcome& outcome) {
    CommandList& commands = recording.commands();
    if (!recording.has_repeated() && outcome.obstacle.empty()) outcome.obstacle = kNew;
    size_t done = 0;
    for (Recording::Segment& segment : recording.segments()) {
      if (recording.has_repeated() && !std::exchange(segment.was_tried, true)) {
        try {
          segment.graph = commands.make_graph(segment.begin, segment.end, backend_);
          outcome.made_graph = true;
        } catch (const DeviceError& error) {
          segment.was_refused = true;
          outcome.refusal = error.what();
        }
      }
      outcome.lacks_graph |= segment.was_refused;
      if (segment.graph == nullptr) continue;
      issue_each(commands, std::exchange(done, segment.end), segment.begin, outcome);
      // The graph's own joins do not cover side-stream work that was launched outside it.
      join();
      ++outcome.launches;
      ++outcome.graph_launches;
      segment.graph->launch();
    }
    issue_each(commands, done, commands.size(), outcome);
  }

  Device::State& state_;
  kernels::Backend& backend_;
  std::mutex mutex_;
  std::condition_variable issued_;
  uint64_t batches_ = 0;  // How often the held commands have been issued.
  CommandList held_;
  LaunchQueue* owner_ = nullptr;  // Null if nothing is held.
  std::thread::id owner_thread_;
  bool has_forked_ = false;  // A held side-stream kernel has no join yet.
  bool needs_join_ = false;  // A side-stream kernel was issued outside a graph, and has not been joined.
};

LaunchQueue::LaunchQueue(const Device& device)
    : device_(device), shared_(DeviceQueue::of(device)), pin_(device.allocator()) {}

void LaunchQueue::begin_call() {
  pin_.reopen();
  is_in_call_ = true;
  key_ = 0;
  mix(4 * graph_generation + (kernels::is_deterministic() ? 1 : 0) + (kernels::allows_tf32() ? 2 : 0));
  batch_size_ = kFirstBatchSize;
  was_interrupted_ = false;
}

CallOutcome LaunchQueue::end_call() {
  is_in_call_ = false;
  try {
    const DeviceQueue::Lock lock = shared_.lock();
    if (shared_.is_owned_by(*this)) shared_.flush();
  } catch (...) {
    // flush() has put it in the outcome.
  }
  pin_.close();
  return std::exchange(outcome_, {});
}

void LaunchQueue::hold(const kernels::Command& command) {
  const DeviceQueue::Lock lock = shared_.lock_for(*this);
  // After one interruption more are likely, and each would cost the other thread a wait.
  was_interrupted_ ? shared_.issue_one(command, outcome_) : shared_.add(*this, command);
}

void LaunchQueue::issue_now(const kernels::Command& command) {
  const DeviceQueue::Lock lock = shared_.lock_for(*this);
  shared_.flush();
  outcome_.obstacle = kTuning;
  shared_.issue_one(command, outcome_);
}

CaptureScope::CaptureScope(std::list<LaunchQueue>& queues) {
  this_threads() = &queues;
  ++count_;
}

CaptureScope::~CaptureScope() {
  this_threads() = nullptr;
  --count_;
}

std::list<LaunchQueue>*& CaptureScope::this_threads() {
  constinit thread_local std::list<LaunchQueue>* queues = nullptr;
  return queues;
}

LaunchQueue* CaptureScope::find_queue(const Device& device) {
  std::list<LaunchQueue>* queues = this_threads();
  if (queues == nullptr) return nullptr;
  const auto found =
      std::find_if(queues->begin(), queues->end(), [&](const LaunchQueue& queue) { return queue.device() == device; });
  if (found == queues->end() && device.type() == "CPU") return nullptr;
  LaunchQueue& queue = found != queues->end() ? *found : queues->emplace_back(device);
  if (!queue.is_in_call()) queue.begin_call();
  return &queue;
}

void outdate_graphs() { ++graph_generation; }

}  // namespace berth::runtime

#include "python/binding/call.h"

#include <unistd.h>

#include <mutex>
#include <utility>

#include "berth/detect/trainer.h"
#include "berth/host/log.h"
#include "berth/host/thread_pool.h"
#include "berth/placement/devices.h"
#include "cli/scores.h"
#include "host/log_output.h"

namespace berth::python {
namespace {

using Json = nlohmann::ordered_json;

// A busy Python thread keeps the GIL for 5 ms, so the work must not ask for it at every batch.
constexpr std::chrono::milliseconds kPollPeriod(200);

thread_local Call* innermost = nullptr;
std::mutex calls_mutex;
int running_calls = 0;

void count_call(int change) {
  const std::lock_guard lock(calls_mutex);
  running_calls += change;
}

Json describe(const detect::TrainingProgress& now) {
  return {{"epoch", now.epoch},
          {"epochs", now.epochs},
          {"batch", now.batch},
          {"batches", now.batches},
          {"losses", now.losses},
          {"images_per_s", now.images_per_s},
          {"seconds_left", now.seconds_left}};
}

}  // namespace

Call::Call(nb::handle console, nb::handle trainer)
    : Console(static_cast<Kind>(nb::cast<int>(console.attr("kind")))),
      console_(console),
      trainer_(trainer),
      next_poll_(Clock::now() + kPollPeriod) {}

void Call::run(const std::function<void()>& work) {
  std::exception_ptr thrown;
  thread_ = PyEval_SaveThread();
  Call* const outer = std::exchange(innermost, this);
  count_call(1);
  try {
    const cli::FrontendScope scope(*this);
    work();
  } catch (...) {
    thrown = std::current_exception();
  }
  signals_.reset();
  if (!log_.empty()) with_gil([] {});
  count_call(-1);
  innermost = outer;
  take_gil();
  if (raised_ || thrown) std::rethrow_exception(raised_ ? std::exchange(raised_, nullptr) : thrown);
}

// Python ends a daemon thread that asks for the GIL at exit by unwinding it, which would abort the process.
void Call::take_gil() {
  try {
    PyEval_RestoreThread(thread_);
  } catch (...) {
    while (true) pause();
  }
}

void Call::with_gil(const std::function<void()>& work) {
  take_gil();
  try {
    show_log();
    work();
  } catch (const std::exception&) {
    if (!raised_) raised_ = std::current_exception();
  }
  thread_ = PyEval_SaveThread();
}

void Call::show_log() {
  if (!log_.empty()) console_.attr("log")(to_message(std::exchange(log_, {})));
}

void Call::route_log() {
  set_log_sink([](LogLevel level, std::string_view text) {
    const std::string line = fmt::format("{}{}\n", log_prefix(level), text);
    if (innermost == nullptr) return static_cast<void>(std::fputs(line.c_str(), stderr));
    innermost->log_ += line;
  });
}

void Call::write(const std::string& text) {
  with_gil([&] { console_.attr("write")(to_message(text)); });
}

void Call::show_bar(const std::string& text, double done) {
  if (Clock::now() < next_bar_) return;
  next_bar_ = Clock::now() + kPollPeriod;
  with_gil([&] { console_.attr("show_bar")(to_message(text), done); });
}

void Call::remove_bar() {
  next_bar_ = {};
  with_gil([&] { console_.attr("remove_bar")(); });
}

// Python keeps SIGINT. A scheduler's SIGTERM, unless the program handles it, ends the process after the checkpoint.
void Call::defer_interruption() {
  if (!signals_) signals_.emplace();
}

bool Call::is_interrupted() {
  if (Clock::now() >= next_poll_) {
    with_gil([] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
    next_poll_ = Clock::now() + kPollPeriod;
  }
  return raised_ || is_asked_to_stop_ || Frontend::is_interrupted();
}

void Call::end_if_interrupted() {
  if (!is_interrupted()) return;
  Frontend::end_if_interrupted();
  if (raised_) throw Error("interrupted");  // run() throws `raised_` in its place.
}

cli::Report Call::launch_ranks(int /*count*/) {
  needs_ranks_ = true;
  return {};
}

void Call::set_threads(int count) {
  const std::lock_guard lock(calls_mutex);
  if (count == num_threads()) return;
  if (running_calls > 1) {
    throw InvalidArgument(
        fmt::format("threads cannot change from {} to {} while another call is using them", num_threads(), count));
  }
  set_num_threads(count);
}

void Call::release_memory() {
  const std::lock_guard lock(calls_mutex);
  if (running_calls > 1) return;
  for (const Device& device : devices_in_use()) {
    release_cached_memory(device);
    reset_memory_stats(device);
  }
}

void Call::notify(const char* event, const Json& facts) {
  with_gil([&] {
    trainer_.attr("_notify")(event, from_json(facts));
    is_asked_to_stop_ = static_cast<bool>(nb::bool_(trainer_.attr("stop")));
  });
}

void Call::observe(detect::TrainingCallbacks& callbacks) {
  const auto classes = std::make_shared<std::vector<std::string>>();
  callbacks.on_start = [this, classes, show = callbacks.on_start](const detect::TrainingPlan& plan) {
    show(plan);
    *classes = plan.classes;
    notify("on_train_start", {{"folder", plan.folder.string()},
                              {"data", plan.options.data},
                              {"val_data", plan.options.val_data},
                              {"classes", plan.classes},
                              {"loss_names", plan.loss_names},
                              {"epochs", plan.epochs},
                              {"epochs_done", plan.epochs_done}});
  };
  callbacks.on_progress = [this, show = callbacks.on_progress](const detect::TrainingProgress& now) {
    show(now);
    notify("on_train_progress", describe(now));
  };
  callbacks.on_scores = [this, classes, show = callbacks.on_scores](const detect::EpochResult& epoch) {
    show(epoch);
    Json facts = describe(epoch.progress);
    facts.update({{"scores", cli::report_scores(epoch.scores, *classes).json},
                  {"is_best", epoch.is_best},
                  {"val_losses", epoch.val_losses},
                  {"rates", epoch.rates}});
    notify("on_fit_epoch_end", facts);
  };
  // This callback makes the run wait for its files, so it is set only if somebody listens.
  bool awaits_files = false;
  with_gil([&] { awaits_files = nb::cast<bool>(trainer_.attr("_has_callback")("on_model_save")); });
  if (awaits_files)
    callbacks.on_epoch = [this](const detect::EpochResult&) { notify("on_model_save", Json::object()); };
}

}  // namespace berth::python

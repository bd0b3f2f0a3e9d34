#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <optional>

#include "cli/frontend.h"
#include "host/interruption.h"
#include "host/progress.h"
#include "python/binding/convert.h"

namespace berth::python {

// One call from Python into Berth. The work runs without the GIL, and this takes it back for moments: to show messages,
// to run callbacks, and to let Python handle signals.
//
// An exception that Python raises in such a moment, like Ctrl-C's, never unwinds the work. It counts as an
// interruption, so that a training run saves and stops, and is raised when the work has returned.
class Call final : public cli::Frontend, Console {
 public:
  // `console` is a berth._console.Console. `trainer` is a berth.Trainer, or None. Both outlive this.
  explicit Call(nb::handle console, nb::handle trainer = nb::none());

  // Needs the GIL. Throws what Python raised meanwhile, or else what `work` threw.
  void run(const std::function<void()>& work);
  // Whether the command left its work to several ranks, which Python has to start.
  bool needs_ranks() const { return needs_ranks_; }

  void defer_interruption() override;
  void outlive_terminal() override {}
  bool is_interrupted() override;
  void end_if_interrupted() override;
  cli::Report launch_ranks(int count) override;
  void set_threads(int count) override;
  void observe(detect::TrainingCallbacks& callbacks) override;

  // Gives cached pages back to the devices, for other jobs, and resets their peaks. It is the work of a call, and does
  // nothing while another one runs.
  static void release_memory();
  // Sends the log lines of threads that are in a call to their consoles.
  static void route_log();

 private:
  using Clock = std::chrono::steady_clock;

  void write(const std::string& text) override;
  void show_bar(const std::string& text, double done) override;
  void remove_bar() override;

  void with_gil(const std::function<void()>& work);
  void take_gil();
  void show_log();
  void notify(const char* event, const nlohmann::ordered_json& facts);

  nb::handle console_;
  nb::handle trainer_;
  PyThreadState* thread_ = nullptr;  // While the GIL is released.
  std::exception_ptr raised_;
  bool is_asked_to_stop_ = false;  // By a callback.
  bool needs_ranks_ = false;
  std::string log_;  // Lines wait here, since the GIL must not be awaited under the log's lock.
  Clock::time_point next_poll_;
  Clock::time_point next_bar_;
  std::optional<InterruptionScope> signals_;
};

}  // namespace berth::python

// What a command needs from the program that runs it, which is `berth` itself or the Python package.
#pragma once

#include "cli/command.h"

namespace berth::detect {
struct TrainingCallbacks;
}  // namespace berth::detect

namespace berth::cli {

// This class is the `berth` program, which owns its process and its signals. The Python package overrides it.
class Frontend {
 public:
  virtual ~Frontend() = default;

  // These three are as in host/interruption.h.
  virtual void defer_interruption();
  virtual void outlive_terminal();
  virtual bool is_interrupted();
  // Does not return if the user interrupted the command: it ends the process by the signal, or throws.
  virtual void end_if_interrupted();

  // Runs the command again as `count` ranks, and waits for them.
  virtual Report launch_ranks(int count);
  virtual void set_threads(int count);
  // Lets the frontend add its own work to the callbacks of a training run that is about to start.
  virtual void observe(detect::TrainingCallbacks& /*callbacks*/) {}
};

// The frontend of this thread's innermost FrontendScope, or else the `berth` program.
Frontend& frontend();

class FrontendScope {
 public:
  explicit FrontendScope(Frontend& frontend);
  ~FrontendScope();
  FrontendScope(const FrontendScope&) = delete;
  FrontendScope& operator=(const FrontendScope&) = delete;

 private:
  Frontend* outer_;
};

}  // namespace berth::cli

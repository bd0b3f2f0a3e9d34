#include "interruption.h"

#include <fmt/core.h>

#include <atomic>
#include <csignal>

namespace berth::cli {
namespace {

std::atomic<int> received = 0;

}  // namespace

void defer_interruption() {
  for (const int signal : {SIGINT, SIGTERM}) {
    struct sigaction action {};
    if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) continue;
    action.sa_handler = [](int number) { received = number; };
    action.sa_flags = SA_RESETHAND | SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

void stop_if_interrupted(const std::string& farewell) {
  if (received == 0) return;
  fmt::print(stderr, "\n{}\n", farewell);
  std::raise(received);
}

}  // namespace berth::cli

#include "cli/frontend.h"

#include <utility>

#include "berth/host/thread_pool.h"
#include "cli/ranks.h"
#include "host/interruption.h"

namespace berth::cli {
namespace {

thread_local Frontend* innermost = nullptr;

}  // namespace

void Frontend::defer_interruption() { berth::defer_interruption(); }
void Frontend::outlive_terminal() { berth::outlive_terminal(); }
bool Frontend::is_interrupted() { return berth::is_interrupted(); }

void Frontend::end_if_interrupted() {
  if (berth::is_interrupted()) end_by_interruption();
}

Report Frontend::launch_ranks(int count) { return cli::launch_ranks(count); }
void Frontend::set_threads(int count) { set_num_threads(count); }

Frontend& frontend() {
  static Frontend program;
  return innermost != nullptr ? *innermost : program;
}

FrontendScope::FrontendScope(Frontend& frontend) : outer_(std::exchange(innermost, &frontend)) {}
FrontendScope::~FrontendScope() { innermost = outer_; }

}  // namespace berth::cli

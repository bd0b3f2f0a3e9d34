#include "cli/ranks.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "host/interruption.h"

namespace berth::cli {
namespace {

using namespace std::chrono_literals;
using Words = std::vector<std::string>;

constexpr int kCannotExecute = 127;
constexpr int kBySignal = 128;  // Plus its number, as a shell and mpirun give it.

std::atomic<int> launcher = 0;
std::atomic<bool> work_has_ended = false;
std::FILE* const real_stderr = stderr;

Words own_command_line() {
  Words words;
  std::ifstream file("/proc/self/cmdline");
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  words.at(0) = std::filesystem::read_symlink("/proc/self/exe");
  return words;
}

// In a process group of its own, since a terminal's Ctrl-C would make it kill the ranks before they have saved.
void start_mpirun(int ranks, const Words& rest) {
  const std::string count = std::to_string(ranks);
  Words words{"mpirun", "--allow-run-as-root", "--bind-to", "none", "--stdin", "none", "--oversubscribe",
              "--host", "localhost:" + count,  "-n",        count};
  words.insert(words.end(), rest.begin(), rest.end());
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  launcher = fork();
  if (launcher < 0) throw Error(fmt::format("cannot start mpirun: {}", std::strerror(errno)));
  if (launcher > 0) return;
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  std::signal(SIGTTOU, SIG_IGN);
  execvp(arguments[0], arguments.data());
  _exit(kCannotExecute);
}

int wait_for_mpirun() {
  int status = 0;
  for (bool has_asked = false; waitpid(launcher, &status, WNOHANG) == 0; std::this_thread::sleep_for(20ms)) {
    if (is_interrupted() && !std::exchange(has_asked, true)) kill(launcher, SIGUSR1);
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : kBySignal + WTERMSIG(status);
}

// Ctrl-Z, and `fg` after it.
void suspend_with_ranks(int /*signal*/) {
  kill(launcher, SIGTSTP);
  std::raise(SIGSTOP);
  kill(launcher, SIGCONT);
}

ExitCode exit_code_of(RankError::Cause cause) {
  switch (cause) {
    case RankError::Cause::kBadInput:
      return kBadInput;
    case RankError::Cause::kDevice:
      return kDeviceUnusable;
    case RankError::Cause::kOutOfMemory:
      return kOutOfMemory;
    default:
      return kFailed;
  }
}

// On the world's thread, whatever the work is doing. The reporter goes first, so that the launcher passes its code on
// and ends the rest. They speak only if that does not happen.
[[noreturn]] void end_rank(const RankError& error) {
  const ExitCode code = exit_code_of(error.cause);
  if (error.is_reporter) {
    report_failure(code, error, real_stderr);
    std::fflush(stdout);
    // A file that is being written may as well be finished.
    for (int tenths = 0; tenths < 30 && !work_has_ended; ++tenths) std::this_thread::sleep_for(100ms);
  } else {
    std::this_thread::sleep_for(7s);
    fmt::print(real_stderr, "berth: {}\n", error.what());
  }
  _exit(code);
}

}  // namespace

Report launch_ranks(int count) {
  // The ranks are all here, so nothing needs more of the network than the loopback interface. Open MPI 5's
  // mpirun refuses to be limited to it, so its prte_if_include is left alone.
  for (const auto& [name, value] : {std::pair{"OMPI_MCA_pml", "ob1"},
                                    {"OMPI_MCA_btl", "self,vader"},
                                    {"OMPI_MCA_oob_tcp_if_include", "lo"},
                                    {"NCCL_SOCKET_IFNAME", "lo"}}) {
    setenv(name, value, /*overwrite=*/0);
  }
  // Quiet, as its remarks on a failed rank would bury the rank's own. Open MPI 4 reads the first, and 5 the second.
  constexpr std::array kQuiet = {"OMPI_MCA_orte_execute_quiet", "PRTE_MCA_prte_execute_quiet"};
  for (const char* name : kQuiet) setenv(name, "1", /*overwrite=*/0);
  Words command = own_command_line();
  command.emplace_back("--wait=false");  // This process has done any waiting.
  start_mpirun(count, command);
  for (const char* name : kQuiet) unsetenv(name);
  defer_interruption();
  std::signal(SIGTSTP, suspend_with_ranks);
  const int code = wait_for_mpirun();

  if (code != kDone && is_interrupted()) end_by_interruption();
  if (code == kCannotExecute) {
    throw DeviceError("several devices need Open MPI's mpirun, which is not on PATH. Install openmpi-bin");
  }
  if (code > kBySignal && code < kBySignal + NSIG) {
    fmt::print(stderr, "berth: a rank was ended by signal {} ({})\n", code - kBySignal, strsignal(code - kBySignal));
  } else if (code != kDone) {
    // If it was mpirun that could not start, it now says why.
    start_mpirun(count, {"true"});
    if (wait_for_mpirun() != 0) throw DeviceError("mpirun cannot start ranks on this machine");
  }
  return {.exit_code = static_cast<ExitCode>(code), .is_silent = true};
}

Report run_as_rank(WorldOptions options, const std::function<Report(const World&)>& work) {
  options.on_failure = end_rank;
  const World world = World::join(options);
  // Only this program's own lines are dropped. MPI and the C library write to the descriptor.
  if (world.rank() > 0) stderr = std::fopen("/dev/null", "we");
  try {
    Report report = work(world);
    report.is_silent = report.is_silent || world.rank() > 0;
    work_has_ended = true;
    return report;
  } catch (const std::exception& error) {
    work_has_ended = true;
    world.fail(error);
    throw;
  }
}

}  // namespace berth::cli

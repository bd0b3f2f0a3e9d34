#include "host/memory_claims.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <fstream>
#include <thread>

#include "host/text.h"

namespace berth {
namespace {

using namespace std::chrono_literals;

std::string pid_namespace() {
  struct stat identity {};
  stat("/proc/self/ns/pid", &identity);
  return std::to_string(identity.st_ino);
}

// Zero if it has none, or has ended.
int parent_of(int pid) {
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("PPid:")) return static_cast<int>(to_integer(trim(line.substr(5))).value_or(0));
  }
  return 0;
}

}  // namespace

LocalSocket claim_memory(const std::string& resource, size_t bytes) {
  static std::atomic<unsigned> serial = 0;
  LocalSocket claim;
  claim.take_name(fmt::format("{}/memory/{}/{}/{}/{}", resource, bytes, pid_namespace(), getpid(), serial++));
  return claim;
}

std::vector<MemoryClaim> memory_claims(const std::string& resource) {
  constexpr int64_t kMostBytes = int64_t{1} << 44;  // Keeps sums from overflowing, whatever names others bind.
  const std::string own_namespace = pid_namespace();
  std::vector<MemoryClaim> claims;
  for (const std::string& name : local_names_after(resource + "/memory/")) {
    const std::vector<std::string_view> fields = split_text(name, "/");
    if (fields.size() != 4) continue;
    claims.push_back(
        {.bytes = static_cast<size_t>(std::clamp<int64_t>(to_integer(fields[0]).value_or(0), 0, kMostBytes)),
         .pid = fields[1] == own_namespace ? static_cast<int>(to_integer(fields[2]).value_or(0)) : 0});
  }
  return claims;
}

LocalSocket lock_claims() {
  LocalSocket lock;
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  while (lock.take_name("claiming") == EADDRINUSE && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(2ms);
  }
  return lock;
}

bool descends_from(int pid, int ancestor) {
  // The depth is bounded, since ids that are reused during the walk could form a cycle.
  for (int depth = 0; depth < 256 && pid > 0 && ancestor > 0; ++depth, pid = parent_of(pid)) {
    if (pid == ancestor) return true;
  }
  return false;
}

}  // namespace berth

#include "host/local_socket.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <fstream>

namespace berth {
namespace {

// The 1 is the version of the naming scheme.
std::string full_name(const std::string& name) { return "berth/1/" + name; }

// Calls bind or connect. An address that starts with a zero byte is abstract.
int at_name(int (*call)(int, const sockaddr*, socklen_t), int descriptor, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length =
      offsetof(sockaddr_un, sun_path) + 1 + full_name(name).copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return call(descriptor, reinterpret_cast<const sockaddr*>(&address), length) == 0 ? 0 : errno;
}

}  // namespace

LocalSocket::LocalSocket() : descriptor_(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)) {
  shutdown(descriptor_, SHUT_RD);
}

LocalSocket::~LocalSocket() {
  if (descriptor_ >= 0) close(descriptor_);
}

int LocalSocket::take_name(const std::string& name) const { return at_name(bind, descriptor_, name); }

// Connecting a datagram socket only looks up the name, and sends nothing.
bool LocalSocket::sees_name(const std::string& name) const { return at_name(connect, descriptor_, name) == 0; }

void LocalSocket::keep_across_exec() {
  // Shell scripts choose descriptors such as 3, 9 and 200 for files of their own, which would close the socket.
  constexpr int kOutOfTheWay = 700;
  const int copy = fcntl(descriptor_, F_DUPFD, kOutOfTheWay);
  if (copy >= 0) close(std::exchange(descriptor_, copy));
  fcntl(descriptor_, F_SETFD, 0);
}

std::vector<std::string> local_names_after(const std::string& prefix) {
  const std::string start = " @" + full_name(prefix);
  std::vector<std::string> names;
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    if (const size_t at = line.find(start); at != std::string::npos) names.push_back(line.substr(at + start.size()));
  }
  return names;
}

}  // namespace berth

// Names that Berth's processes on one machine hold, in order to tell each other what they have taken.
//
// A name is in Linux's abstract socket namespace. Binding one is atomic and open to every user, the kernel frees it
// when the process ends in any way, and there is no file to own, clean up or replace with a link. Nothing is ever sent
// or received. Where sockets are forbidden, or between network namespaces, no name is seen.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace berth {

// A local datagram socket, or none if the system refuses one.
class LocalSocket {
 public:
  LocalSocket();
  ~LocalSocket();
  LocalSocket(LocalSocket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  LocalSocket& operator=(LocalSocket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }

  // Returns errno, or zero.
  int take_name(const std::string& name) const;
  bool sees_name(const std::string& name) const;
  // Without this, programs that the process executes do not inherit the name.
  void keep_across_exec();

 private:
  int descriptor_;
};

// The names that start with `prefix`, without it.
std::vector<std::string> local_names_after(const std::string& prefix);

}  // namespace berth

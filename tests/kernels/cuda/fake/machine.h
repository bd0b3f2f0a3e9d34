// Runs the real command on a fake eight-card server, each time in a process of its own.
#pragma once

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <deque>

#include "tests/support/fake_gpu/server.h"
#include "tests/support/scratch_folder.h"

namespace berth::fake {

namespace fs = std::filesystem;
using nlohmann::json;

class Job {
 public:
  // `line` goes through the shell, and ends by executing the command.
  Job(const std::string& line, fs::path log, int user) : log_(std::move(log)), pid_(fork()) {
    if (pid_ != 0) return;
    if (user != 0 && setuid(user) != 0) _exit(126);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    execl("/bin/sh", "sh", "-c", fmt::format("{} >'{}' 2>&1", line, log_.string()).c_str(), nullptr);
    _exit(127);
  }
  ~Job() {
    if (!has_ended() && kill(pid_, SIGKILL) == 0) waitpid(pid_, nullptr, 0);
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  int pid() const { return pid_; }
  int exit_code() const { return WIFEXITED(status_) ? WEXITSTATUS(status_) : -1; }

  // All that it has written, once that includes `text`, it has ended or a minute has passed.
  std::string output(std::string_view text = "\a") {
    const auto waiting = [&] { return !has_ended() && test::contents_of(log_).find(text) == std::string::npos; };
    for (int i = 0; i < 12'000 && waiting(); ++i) usleep(5000);
    return test::contents_of(log_);
  }

 private:
  bool has_ended() { return ended_ = ended_ || waitpid(pid_, &status_, WNOHANG) == pid_; }

  fs::path log_;
  pid_t pid_;
  int status_ = -1;
  bool ended_ = false;
};

// nvidia-smi's cards 0 and 1 are T4s, and the rest H100s.
class Machine {
 public:
  Machine() {
    const fs::path state = folder.write("state", std::string(sizeof(Server), '\0'));
    server = std::construct_at(map_server(folder.path()));
    for (int i = 0; i < kMaxCards; ++i) {
      if (i < 2) card(i).is_t4 = true, card(i).total = 15 * kGiB;
      folder.write(pci(i) / "vendor", "0x10de\n");
      folder.write(pci(i) / "device", i < 2 ? "0x1eb8\n" : "0x2330\n");
      folder.write(pci(i) / "class", "0x030200\n");
      fs::create_symlink("../drivers/nvidia", pci(i) / "driver");
      folder.write(fmt::format("dev/nvidia{}", i), "");
    }
    // The library looks for its modules beside itself.
    fs::create_directory(lib());
    fs::copy(BERTH_LIBRARY, lib());
    for (const auto& file : fs::directory_iterator(fs::path(BERTH_LIBRARY).parent_path())) {
      if (file.path().filename().string().starts_with("libberth_cpu"))
        fs::create_symlink(file, lib() / file.path().filename());
    }
    fs::create_symlink(BERTH_FAKED_MODULE, module());
    for (const fs::path& shared : {folder.path(), state}) fs::permissions(shared, fs::perms::all);
  }
  ~Machine() { munmap(server, sizeof(Server)); }

  Card& card(int smi_index) const { return server->cards[smi_index]; }
  fs::path pci(int i) const {
    return folder.path() / fmt::format("sys/bus/pci/devices/0000:{:02x}:00.0", Server::bus(i));
  }
  fs::path lib() const { return folder.path() / "lib"; }
  fs::path module() const { return lib() / "libberth_cuda.so"; }

  // With the module as it is shipped, NVIDIA's own runtime answers.
  void use_real_module() const {
    fs::remove(module());
    fs::copy(fs::path(BERTH_LIBRARY).parent_path() / "libberth_cuda.so", module());
  }
  void bind_cards_to(const std::string& driver) const {
    fs::remove_all(folder.path() / "dev");
    server->has_nvml = false;
    server->driver_version = 0;
    for (int i = 0; i < kMaxCards; ++i) {
      fs::remove(pci(i) / "driver");
      if (!driver.empty()) fs::create_symlink("../drivers/" + driver, pci(i) / "driver");
    }
  }
  void occupy(int smi_index, size_t bytes, unsigned load) const {
    card(smi_index).add_process(kMadeUpPid + card(smi_index).process_count, bytes);
    card(smi_index).load = load;
  }
  std::vector<int> contexts_made() const {
    std::vector<int> counts;
    for (const Card& one : server->cards) counts.push_back(one.contexts_made);
    return counts;
  }

  Job& start(const std::string& arguments, int user = 0) {
    const std::string line = fmt::format(
        "exec env -u CUDA_VISIBLE_DEVICES -u CUDA_DEVICE_ORDER FAKE_SERVER='{}' LD_PRELOAD='{}' "
        "LD_LIBRARY_PATH='{}'${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}} {} '{}' {}",
        folder.path().string(), BERTH_FAKE_SERVER, lib().string(), environment, BERTH_COMMAND, arguments);
    return jobs.emplace_back(line, folder.path() / fmt::format("log{}", logs_++), user);
  }
  json devices() { return json::parse(start("devices --json").output()); }

  Job& start_job(const std::string& options = "", int user = 0) {
    server->holds_jobs = true;
    return start("bench imgsz=32 batch=2 " + options, user);
  }
  // nvidia-smi's number for a job's card, from its first line.
  static int card_of(Job& job) {
    const std::string output = job.output("\nmemory ");
    const size_t line = output.find("device     /device:GPU:");
    EXPECT_NE(line, std::string::npos) << output;
    return line == std::string::npos ? -1 : std::stoi(output.substr(output.find("nvidia-smi's GPU ", line) + 17));
  }
  int card_taken(const std::string& options = "") { return card_of(start_job(options)); }

  // The number of jobs that each card gets.
  std::vector<int> start_together(int count, int first_user = 0) {
    server->together = count;
    server->started = server->asked = 0;
    const size_t first = jobs.size();
    for (int i = 0; i < count; ++i) start_job("device=auto", first_user == 0 ? 0 : first_user + i);
    std::vector<int> counts(kMaxCards);
    for (size_t i = first; i < jobs.size(); ++i) ++counts.at(card_of(jobs[i]));
    return counts;
  }

  test::ScratchFolder folder;
  Server* server;
  std::string environment;
  std::deque<Job> jobs;

 private:
  int logs_ = 0;
};

class EightCards : public testing::Test, public Machine {};

}  // namespace berth::fake

#include "cli/device_options.h"

#include <unistd.h>

#include "berth/allocator/allocator.h"
#include "berth/host/thread_pool.h"
#include "berth/placement/cards.h"
#include "berth/placement/config.h"
#include "berth/placement/scope.h"
#include "cli/frontend.h"
#include "host/progress.h"

namespace berth::cli {
namespace {

void announce(const DeviceChoice& choice) {
  const Device& device = choice.device;
  const std::string threads = fmt::format(", {} thread{}", num_threads(), num_threads() == 1 ? "" : "s");
  print_message("device     {} ({}{}), because {}\n", device.name(), device.label(),
                device.type() == "CPU" ? threads : "", choice.reason);
  print_message("memory     at most {}\n", format_bytes(device.allocator().stats().limit));
}

// Collective.
void announce_ranks(const World& world) {
  const std::vector<std::string> facts = world.gather_bytes(
      fmt::format("process {}, {} core{}, at most {}", getpid(), world.cores(), world.cores() == 1 ? "" : "s",
                  format_bytes(current_device().allocator().stats().limit)));
  for (int rank = 0; rank < world.size(); ++rank) {
    print_message("{:<11}{}: {}\n", rank == 0 ? "ranks" : "", world.describe(rank), facts[rank]);
  }
}

}  // namespace

void DeviceOptions::declare(Options& options) {
  options.add("device", device_, "cpu, a GPU's number or UUID, /gpu:1 or cuda:1; auto takes the idlest GPU with room");
  options.add("threads", threads_, "Threads for CPU kernels; by default every available core");
  options.add("memory_fraction", memory_fraction_, "The most to take of the device's total memory, in (0, 1]");
  options.add("memory_limit", memory_limit_, "The same in bytes, or such as 512MiB");
  options.add("allow_growth", allow_growth_, "Take memory as it is needed, the default, or the whole limit at once");
  options.add("deterministic", deterministic_, "Only GPU kernels that give the same bits on every run, the default");
  options.add("tune", tune_,
              "Time the GPU's kernels for each new shape in training and cache the best. By default, only in runs of "
              "20,000 steps or more");
  options.add("allow_soft_placement", allow_soft_placement_, "Let the CPU stand in for an unusable device");
  options.add("log_device_placement", log_device_placement_, "Log where each kind of op runs");
  options.add("placement_log", placement_log_file_, "A new file for the same with reasons and copies, as JSON Lines");
}

void DeviceOptions::declare_for_ranks(Options& options) {
  const size_t device = options.all.size();
  declare(options);
  options.all[device].meaning += ". A list, such as 0,1 or cpu,cpu, starts a rank on each";
  options.add("wait", wait_,
              "Wait until a GPU has room for the memory limit, or for a quarter of the card, and claim it");
  options.add("rank_timeout", rank_timeout_, "Seconds of silence after which a rank is taken for lost");
}

Device DeviceOptions::open() {
  configure_any();
  const DeviceChoice choice = choose_device(device_);
  configure_for(choice.device);
  announce(choice);
  open_placement_log();
  return choice.device;
}

Report DeviceOptions::run_on_ranks(const std::function<Report(const World&)>& work) {
  configure_any();
  const std::vector<std::string> listed = split_devices(device_);
  if (wait_ && launched_ranks() > 1) {
    throw InvalidArgument(
        "wait=true cannot hold back ranks that have started. Put `berth run wait=true` before mpirun");
  }
  const GpuReservation room =
      wait_ ? wait_for_room(listed.size() > 1 ? device_ : listed[0], [] { frontend().end_if_interrupted(); }) : nullptr;
  if (listed.size() > 1 && launched_ranks() == 1) return frontend().launch_ranks(static_cast<int>(listed.size()));
  const WorldOptions options{.device = listed.size() > 1 ? device_ : listed[0],
                             .timeout_seconds = rank_timeout_,
                             .on_device = [this](const Device& device) { configure_for(device); }};
  return run_as_rank(options, [&](const World& world) {
    announce(world.device());
    if (world.size() > 1) announce_ranks(world);
    if (world.rank() == 0) open_placement_log();
    return work(world);
  });
}

// The limit comes before the choice, since it decides which cards have room.
void DeviceOptions::configure_any() const {
  if (memory_fraction_ && !(*memory_fraction_ > 0 && *memory_fraction_ <= 1)) {
    throw InvalidArgument(fmt::format("memory_fraction is {}, expected above 0 and at most 1", *memory_fraction_));
  }
  configure({.allow_soft_placement = allow_soft_placement_,
             .log_device_placement = log_device_placement_,
             .gpu_options = {.deterministic = deterministic_, .tune = tune_}});
  if (device_ != "auto" && !names_a_gpu()) return;
  if (memory_fraction_ || memory_limit_) change_memory_limit("GPU", memory_fraction_, memory_limit());
  configure({.gpu_options = {.allow_growth = allow_growth_}});
}

void DeviceOptions::configure_for(const Device& device) const {
  if (threads_) frontend().set_threads(*threads_);
  if (device.type() != "CPU") return;
  if (memory_fraction_ || memory_limit_) change_memory_limit("CPU", memory_fraction_, memory_limit());
  configure({.cpu_options = {.allow_growth = allow_growth_}});
}

void DeviceOptions::open_placement_log() {
  if (placement_log_file_) placement_log_.emplace(std::filesystem::path(*placement_log_file_));
}

void announce_precision(bool amp, DType dtype) {
  print_message("precision  {}{}\n", to_string(dtype),
                amp && dtype == DType::kFloat32 ? ", because Berth has no faster 16-bit kernels for this device" : "");
}

}  // namespace berth::cli

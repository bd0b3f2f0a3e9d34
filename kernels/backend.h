// The seam between Berth and a kind of device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "berth/kernels/dtype.h"

namespace berth {

class MemorySource;

namespace kernels {

class Kernel;
struct ConvShape;
struct InferenceConv;

// The scratch memory with which a back end tries a kernel of its own before it relies on it.
struct CheckNeed {
  size_t bytes = 0;  // Zero if nothing is due.
  // If more than `bytes`, what it can use to time the kernel against its alternative. It is not worth an eviction.
  size_t for_tuning = 0;
};

// A kernel runs with `least` bytes of scratch memory, and at its best with `wanted`.
struct ScratchNeed {
  size_t least = 0;
  size_t wanted = 0;
  // If more than `wanted`, what the next launch can use to time its alternatives. It is not worth an eviction.
  size_t for_tuning = 0;
  // The next launch may load code, which takes memory beside the pool.
  bool loads_code = false;
  // If one is due, the rest stands only once check_kernel() has had this memory.
  CheckNeed check;
};

// Which of the kernels in fused_conv.h a back end takes for one layer.
struct ConvFusion {
  bool forward = false;
  // How many parts of the weight gradient FusedConvBackward writes. Zero if the back end does not take that kernel.
  int weight_parts = 0;
  // The fused kernels take the input as a packed image, and make no gradient of it.
  bool is_stem = false;
  // The separate kernels copy an input or an input's gradient that is a slice, so it pays to give them a packed one.
  bool packs_slices = false;
  // If one is due, the rest stands only once check_fusion() has had this memory.
  CheckNeed check;
};

// Whether a back end takes a kernel that not all do.
struct Support {
  bool takes = false;
  bool is_too_large = false;  // It may take the same kernel for fewer samples or heads.
  // If not zero, the answer stands only once check_support() has had this much scratch memory.
  size_t check_bytes = 0;
};

// The moment at which a device gets to a point in its work, by its own clock. The back end outlives it.
class Timestamp {
 public:
  virtual ~Timestamp() = default;

  // Never waits.
  virtual bool reached() = 0;
  // Waits until this one is reached. `earlier` is from the same back end.
  virtual double seconds_since(const Timestamp& earlier) = 0;
};

// A call of launch() or launch_on_side_stream(), or with no kernel, of join().
struct Command {
  const Kernel* kernel = nullptr;
  std::span<std::byte> scratch;
  bool aside = false;
};

// Commands that a device takes all at once. The back end outlives it.
class Graph {
 public:
  virtual ~Graph() = default;

  virtual void launch() = 0;
};

// One opened device. Kernels and copies take effect in the order of the calls, possibly after the call has returned, so
// memory may be reused as soon as its last use has been issued. A back end never computes a shape, allocates device
// memory or sees a gradient. Thread-safe. Failures are DeviceError.
class Backend {
 public:
  virtual ~Backend() = default;

  // The pages that this device's allocator draws on. The back end outlives the source.
  virtual std::unique_ptr<MemorySource> create_memory_source() = 0;

  // What mixed precision computes in here: float32 if no 16-bit type is faster.
  virtual DType fast_dtype() const = 0;

  // Depends on shapes, dtypes and alignment only, and reads no operand.
  virtual ScratchNeed scratch_need(const Kernel& kernel) = 0;
  // `scratch` is aligned to 256 bytes, and its size is within the kernel's need.
  virtual void launch(const Kernel& kernel, std::span<std::byte> scratch) = 0;
  // Compares the code that would run the kernel with its alternative, on values of its own, and waits for the result.
  virtual void check_kernel(const Kernel& /*kernel*/, std::span<std::byte> /*scratch*/) {}

  // Whether it takes fused kernels for any layer in this dtype.
  virtual bool fuses(DType /*dtype*/) { return false; }
  virtual ConvFusion conv_fusion(const ConvShape& /*shape*/, DType /*dtype*/) { return {}; }
  // Compares the layer's fused kernels with the separate ones, and waits for the result. conv_fusion() then no longer
  // offers one that differs, or that tuning finds slower.
  virtual void check_fusion(const ConvShape& /*shape*/, DType /*dtype*/, std::span<std::byte> /*scratch*/) {}
  // The size of the kernel's packed weights, or zero if the back end does not take it. Kernels that have the same
  // weights and this same size can share them.
  virtual int64_t packed_weight_floats(const InferenceConv& /*kernel*/) { return 0; }

  // For the attention kernels, and for a Matmul with an epilogue. It reads no operand, and a result may have a null
  // address, which counts as aligned. The answer for an AttentionBackward holds for its forward pass too.
  virtual Support support(const Kernel& /*kernel*/) { return {}; }
  // Prepares the kernel and compares its kind with a plain computation, and waits for the result.
  virtual void check_support(const Kernel& /*kernel*/, std::span<std::byte> /*scratch*/) {}

  // How many values an op that works in blocks should take at once. A CPU keeps them in its cache, and a GPU needs more
  // to be busy.
  static constexpr int64_t kCachedElements = 1 << 21;
  static constexpr int64_t kGpuBlockElements = 1 << 24;
  virtual int64_t block_elements() const { return kCachedElements; }

  // The host memory may be reused on return.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  // Waits for earlier work, but for what runs aside.
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  // Waits for all work.
  virtual void synchronize() = 0;

  // Work that runs aside starts after all earlier work, and later work that is not aside waits for it only from the
  // next join() on.
  virtual bool has_side_stream() const { return false; }
  virtual void launch_on_side_stream(const Kernel& kernel, std::span<std::byte> scratch) { launch(kernel, scratch); }
  virtual void upload_on_side_stream(void* device, const void* host, size_t bytes) { upload(device, host, bytes); }
  virtual void join() {}

  // Runs nothing. The commands have been issued before, and join all that they run aside. Null if issuing them one by
  // one is as fast.
  virtual std::unique_ptr<Graph> make_graph(std::span<const Command> /*commands*/) { return nullptr; }

  // Whose code runs the kernel, for the placement log and the profiler. The text lives as long as the back end.
  virtual std::string_view library(const Kernel& kernel);
  // Marks the end of the work issued so far. The default waits for that work, and reads the host's clock.
  virtual std::unique_ptr<Timestamp> timestamp();

  // What tuning has settled so far, as lines of text. A back end that is given them makes the same choices from then
  // on, and ignores the lines that are not for its card and libraries.
  virtual std::string kernel_choices() { return {}; }
  virtual void use_kernel_choices(std::string_view /*lines*/) {}

  // Where kernels report bad data (faults.h): host memory that the device writes at the same address. It starts as
  // zero.
  virtual uint64_t* fault_word() { return &fault_word_; }

 private:
  uint64_t fault_word_ = 0;
};

inline void issue(Backend& backend, const Command& command) {
  if (command.kernel == nullptr) return backend.join();
  command.aside ? backend.launch_on_side_stream(*command.kernel, command.scratch)
                : backend.launch(*command.kernel, command.scratch);
}

struct PhysicalDevice {
  std::string
      description;    // Such as "device: 0, name: NVIDIA H100, pci bus id: 0000:01:00.0, compute capability: 9.0".
  std::string model;  // Such as "NVIDIA H100".
  size_t total_memory = 0;
  std::string bus_id;      // Such as "0000:01:00.0"; empty if it is on no bus.
  std::vector<int> peers;  // The indices of the devices whose memory this one can access directly.
  std::string uuid;        // As nvidia-smi writes it; empty unless it is an NVIDIA card.
  std::optional<int> smi_index;
};

// All the devices of one type.
class Platform {
 public:
  virtual ~Platform() = default;

  // In capitals, as in device names: "CPU", "GPU".
  virtual std::string type() const = 0;
  // What it was built with and for, to show in a diagnosis.
  virtual std::string build() const { return {}; }
  // Takes no device memory. Throws DeviceError, with the cause and its fix, rather than return no devices.
  virtual std::vector<PhysicalDevice> discover() = 0;
  // Throws DeviceError if the device cannot run kernels.
  virtual std::unique_ptr<Backend> open(int index) = 0;
};

// Both open a module from the folder that holds libberth, and throw DeviceError with the reason if it does not load.
// The CPU's is the one for the best instruction set here, or the one that BERTH_CPU_ISA names.
std::unique_ptr<Platform> load_cpu_platform();
std::unique_ptr<Platform> load_cuda_platform();

}  // namespace kernels
}  // namespace berth

// What a module exports. The caller owns the result. The loader first checks berth_seam_version.
extern "C" berth::kernels::Platform* berth_platform();

// A GPU server that is not there. One library answers for the CUDA runtime, the driver and NVML, and for the handles of
// cuBLASLt and cuDNN. It computes nothing, and aborts on a call that breaks the rules in cuda.h.
//
// If FAKE_SERVER names a folder, the server is the file `state` in it, which every process maps, and the folder stands
// for the machine's root. Otherwise the server is this process's own.
#pragma once

#include <cuda.h>
#include <driver_types.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <set>
#include <string>
#include <vector>

// The types behind CUDA's handles.
struct CUctx_st {
  std::atomic<int> holders = 0;
};
// The work of a capture: for each call, its name and the calls that it directly follows.
struct CUgraph_st {
  struct Node {
    std::string call;
    std::set<size_t> after;
  };
  std::vector<Node> nodes;
  std::set<CUstream_st*> streams;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
  CUcontext context;
  cudaGraph_t capture = nullptr;
  std::set<size_t> last_nodes;
};

namespace berth::fake {

inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr size_t kGiB = size_t{1} << 30;
inline constexpr size_t kPage = 2 * kMiB;
inline constexpr size_t kContextBytes = 400 * kMiB;
inline constexpr int kMaxCards = 8;
// Linux gives out no id from here on, so these are made-up processes, which never end.
inline constexpr int kMadeUpPid = 4'999'990;

struct Process {
  std::atomic<int> pid = 0;
  std::atomic<size_t> bytes = 0;
  bool draws_only = false;
};

struct Card {
  Process& add_process(int pid, size_t bytes) {
    Process& process = processes[process_count++];
    process.bytes = bytes;
    process.pid = pid;
    return process;
  }

  const char* model() const { return is_t4 ? "Tesla T4" : "NVIDIA H100 80GB HBM3"; }

  bool is_t4 = false;  // Which CUDA counts after the H100s, unless told to go by the bus.
  bool is_mig_instance = false;
  bool virtual_memory = true;
  bool is_integrated = false;
  size_t total = 80 * kGiB;
  unsigned load = 0;
  CUcomputemode mode = CU_COMPUTEMODE_DEFAULT;
  cudaError_t launch_failure = cudaSuccess;
  CUresult access_failure = CUDA_SUCCESS;

  std::atomic<int> contexts_made = 0;
  std::atomic<int> process_count = 0;
  Process processes[32];
};

struct Server {
  // Different for each server, so that tests running side by side claim different cards.
  std::string uuid(int card) const {
    char text[48];
    std::snprintf(text, sizeof text, "%s-%x%x0000f0-%04x-%04x-0000-000000000000",
                  cards[card].is_mig_instance ? "MIG" : "GPU", card / 2, card, serial >> 16, serial & 0xFFFF);
    return text;
  }
  static int bus(int card) { return 0x1A + card; }

  unsigned serial = getpid();
  int card_count = kMaxCards;
  Card cards[kMaxCards];  // In nvidia-smi's order.
  int driver_version = 13000;
  int newest_code = 90;  // The architecture that the kernels were compiled for, unless the card is older.
  cudaError_t start_failure = cudaSuccess;
  bool has_nvml = true;
  bool shows_host_pids = false;
  bool forbids_sockets = false;
  uint8_t read_byte = 0x3F;  // Whatever is read back. This makes 0.747 in float32.
  // A kernel after the one that proves the card never returns, so a job keeps its card until it is killed.
  bool holds_jobs = false;
  // So many processes start CUDA at the same moment, and none gets its context before all have asked for one.
  int together = 0;
  std::atomic<int> started = 0;
  std::atomic<int> asked = 0;
};

inline Server* map_server(const std::string& folder) {
  const int file = open((folder + "/state").c_str(), O_RDWR | O_CLOEXEC);
  void* shared = mmap(nullptr, sizeof(Server), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return static_cast<Server*>(shared);
}

// What this process holds.
struct Client {
  struct Mapping {
    size_t bytes = 0;
    bool accessible = false;
    std::set<int> cards;  // That were given access.
  };

  CUctx_st contexts[kMaxCards];  // By CUDA's number, as are the entries.
  Process* entries[kMaxCards] = {};
  CUdeviceptr next_address = CUdeviceptr{1} << 50;
  std::map<CUdeviceptr, size_t> ranges;
  std::map<CUdeviceptr, Mapping> mappings;
  int handles = 0;
  int events = 0;
  int graphs = 0;
  int captures = 0;  // Under way.
  cudaGraphExec_t launched = nullptr;
  std::atomic<int> dependent_launches = 0;
  int pinned_buffers = 0;
  bool busy = false;                                         // Until it waits for the device.
  std::set<cudaStream_t> busy_streams;                       // The same, for these alone.
  std::vector<std::pair<cudaStream_t, cudaStream_t>> waits;  // Which stream was made to wait for which.
};

Server& server();
Client& client();
// This thread's.
std::vector<CUcontext>& context_stack();
// Every call that gives a stream work goes through here. False if it was captured instead.
bool issue(cudaStream_t stream, const std::string& call);
// Starts a process's own server and client afresh.
void reset();

// Those that have not ended.
std::vector<const Process*> processes_on(const Card& card);
size_t free_bytes(const Card& card);

}  // namespace berth::fake

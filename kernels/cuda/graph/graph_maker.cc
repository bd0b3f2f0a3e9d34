#include "kernels/cuda/graph/graph_maker.h"

#include <fmt/core.h>

#include "berth/host/log.h"
#include "kernels/cuda/device/status.h"
#include "kernels/cuda/graph/schedule.h"

namespace berth::kernels::cuda {
namespace {

constexpr const char* kAction = "make a CUDA graph";

using GraphPointer = std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)>;
using InstancePointer = std::unique_ptr<CUgraphExec_st, cudaError_t (*)(cudaGraphExec_t)>;

struct Instance {
  // A plan that was compiled at run time owns the code that the graph launches.
  std::vector<std::shared_ptr<const void>> plans;
  InstancePointer graph{nullptr, cudaGraphExecDestroy};
};

class CudaGraph final : public Graph {
 public:
  CudaGraph(const Context& context, std::unique_ptr<Instance> instance, cudaStream_t stream)
      : context_(context), instance_(std::move(instance)), stream_(stream) {}

  ~CudaGraph() override {
    context_.dispose_of(instance_, [this] { cudaStreamSynchronize(stream_); });
  }

  void launch() override {
    const Context::Scope scope(context_);
    check(cudaGraphLaunch(instance_->graph.get(), stream_), "launch a CUDA graph");
  }

 private:
  const Context& context_;
  std::unique_ptr<Instance> instance_;
  cudaStream_t stream_;
};

// Calls issue(index, stream) for each node, on its stream and behind those that it waits for. A kernel is launched
// dependently only where its one edge comes from another of Berth's kernels. CUDA allows such edges between kernels
// alone, and a library's call may end with anything.
template <class Issue>
void issue_nodes(std::span<const GraphNode> nodes, std::span<const StreamPointer> streams, bool dependently,
                 const Issue& issue) {
  std::vector<LaunchStream> all;
  all.reserve(streams.size());
  for (const StreamPointer& each : streams) all.push_back({each.get(), dependently});
  std::vector<bool> is_used(streams.size());
  std::map<size_t, EventPointer> ended;
  const EventPointer edge = make_event();
  record_event(edge, all[0].handle);
  for (size_t i = 0; i < nodes.size(); ++i) {
    const GraphNode& node = nodes[i];
    LaunchStream& stream = all[node.stream];
    // A stream joins the capture by waiting for an event of it.
    if (node.stream != 0 && !is_used[node.stream] && node.waits.empty()) wait_for_event(stream.handle, edge);
    is_used[node.stream] = true;
    for (const size_t earlier : node.waits) wait_for_event(stream.handle, ended.at(earlier));
    if (!node.waits.empty()) stream.ends_with_own_kernel = false;
    issue(i, stream);
    if (node.is_awaited) record_event(ended.emplace(i, make_event()).first->second, stream.handle);
  }
  for (size_t other = 1; other < all.size(); ++other) {
    if (!is_used[other]) continue;
    record_event(edge, all[other].handle);
    wait_for_event(all[0].handle, edge);
  }
}

template <class Issue>
GraphPointer capture(std::span<const GraphNode> nodes, std::span<const StreamPointer> streams, bool dependently,
                     const Issue& issue) {
  cudaStream_t origin = streams[0].get();
  check(cudaStreamBeginCapture(origin, cudaStreamCaptureModeThreadLocal), kAction);
  cudaGraph_t graph = nullptr;
  try {
    issue_nodes(nodes, streams, dependently, issue);
  } catch (...) {
    // Even a capture that has failed must be ended.
    if (cudaStreamEndCapture(origin, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(origin, &graph), kAction);
  return {graph, cudaGraphDestroy};
}

InstancePointer instantiate(const GraphPointer& graph) {
  cudaGraphExec_t made = nullptr;
  check(cudaGraphInstantiateWithFlags(&made, graph.get(), 0), kAction);
  return {made, cudaGraphExecDestroy};
}

// The code that was loaded decides, not the card: on Hopper, PTX for an older card has no instruction that waits.
// Graphs have had edges for dependent launch since CUDA 12.3.
bool can_launch_dependently() {
  cudaFuncAttributes code{};
  int driver = 0;
  check(cudaFuncGetAttributes(&code, relay_entry_point()), "describe a kernel");
  check(cudaDriverGetVersion(&driver), "use the NVIDIA driver");
  return code.ptxVersion >= 90 && driver >= 12030;
}

}  // namespace

GraphMaker::GraphMaker(const Context& context, Launcher& launcher, GpuRunners& runners, const Switches& switches)
    : context_(context), launcher_(launcher), runners_(runners), branches_(switches.branches) {
  if (!switches.dependent_launch || !can_launch_dependently()) launches_dependently_ = false;
}

std::unique_ptr<Graph> GraphMaker::make(std::span<const Command> commands, cudaStream_t stream) {
  const std::vector<GraphNode> nodes = schedule(commands, branches_);
  auto instance = std::make_unique<Instance>();
  std::unique_lock lock(capture_mutex());
  while (std::ssize(streams_) < kGraphStreams) streams_.push_back(make_stream());
  const bool dependently = launches_dependently_ ? *launches_dependently_ : passes_launch_check();
  launches_dependently_ = dependently;
  const GraphPointer graph = capture(nodes, streams_, dependently, [&](size_t index, LaunchStream& on) {
    GpuRunners::OnStream executor(runners_, on);
    launcher_.launch(*nodes[index].kernel, nodes[index].scratch, executor);
    if (executor.plan()) instance->plans.push_back(executor.plan());
  });
  lock.unlock();
  instance->graph = instantiate(graph);
  return std::make_unique<CudaGraph>(context_, std::move(instance), stream);
}

// Runs a relay through every kind of edge that make() gives a graph: dependent ones in a row, and full ones from and to
// kernels that have dependent edges too.
bool GraphMaker::passes_launch_check() {
  const GraphNode nodes[] = {
      {}, {}, {.is_awaited = true}, {.stream = 1, .waits = {2}}, {.stream = 1, .is_awaited = true}, {.waits = {4}}, {}};
  std::string fault;
  try {
    void* pinned = nullptr;
    check(cudaHostAlloc(&pinned, sizeof(unsigned), cudaHostAllocMapped), "pin host memory");
    const std::unique_ptr<void, cudaError_t (*)(void*)> owner(pinned, cudaFreeHost);
    auto* out_of_turn = static_cast<unsigned*>(pinned);
    *out_of_turn = 0;
    const InstancePointer relay = instantiate(capture(nodes, streams_, true, [&](size_t index, LaunchStream& on) {
      auto turn = static_cast<unsigned>(index);
      void* arguments[] = {&turn, static_cast<void*>(&out_of_turn)};
      start_kernel(relay_entry_point(), dim3(1), dim3(1), 0, arguments, on);
    }));
    check(cudaGraphLaunch(relay.get(), streams_[0].get()), "launch a CUDA graph");
    check(cudaStreamSynchronize(streams_[0].get()), "finish the GPU's work");
    if (*out_of_turn == 0) return true;
    fault = "a kernel did not wait for the one before it";
  } catch (const DeviceError& error) {
    fault = error.what();
  }
  log(LogLevel::kWarning, fmt::format("Dependent launch failed its check on this GPU: {}. Berth does without it, which "
                                      "costs about a microsecond for each kernel. Please report this",
                                      fault));
  return false;
}

}  // namespace berth::kernels::cuda

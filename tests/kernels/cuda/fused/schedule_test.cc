// How a graph's commands are spread over streams.
#include "kernels/cuda/graph/schedule.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <deque>
#include <iostream>
#include <random>

#include "berth/allocator/memory_source.h"
#include "berth/berth.h"
#include "berth/detect/yolo.h"
#include "kernels/cuda/graph/accesses.h"
#include "kernels/shared/norm/batch_norm.h"
#include "tests/kernels/cuda/fused/devices.h"
#include "tests/kernels/cuda/steps.h"

namespace berth::kernels::cuda {
namespace {

// For each node, those that have ended before it starts.
std::vector<std::vector<bool>> ancestors_of(const std::vector<GraphNode>& nodes) {
  std::vector<std::vector<bool>> all(nodes.size(), std::vector<bool>(nodes.size()));
  std::map<int, size_t> last;
  for (size_t i = 0; i < nodes.size(); ++i) {
    std::vector<size_t> parents = nodes[i].waits;
    for (const size_t parent : parents) EXPECT_TRUE(nodes[parent].is_awaited);
    if (last.contains(nodes[i].stream)) parents.push_back(last[nodes[i].stream]);
    for (const size_t parent : parents) {
      for (size_t j = 0; j <= parent; ++j) all[i][j] = all[i][j] || all[parent][j] || j == parent;
    }
    last[nodes[i].stream] = i;
  }
  return all;
}

// The most nodes that have to run one after another.
int longest_chain(const std::vector<GraphNode>& nodes) {
  std::vector<int> length(nodes.size());
  int on_stream[kGraphStreams] = {};
  for (size_t i = 0; i < nodes.size(); ++i) {
    int& own = on_stream[nodes[i].stream];
    for (const size_t parent : nodes[i].waits) own = std::max(own, length[parent]);
    length[i] = ++own;
  }
  return std::ranges::max(on_stream);
}

// Commands on numbered blocks of memory, which nothing touches.
class Program {
 public:
  static constexpr size_t kBlockBytes = 1024;

  static std::byte* block(int number) { return reinterpret_cast<std::byte*>(kBlockBytes * (number + 1)); }

  void copy(int from, int to, std::optional<int> scratch = {}, bool aside = false) {
    const NormApply& kernel =
        applies_.emplace_back(NormApply{{1, kBlockBytes / 4}, {{block(from)}}, {}, {}, {}, {{block(to)}}});
    commands.push_back(
        {&kernels_.emplace_back(kernel), {scratch ? block(*scratch) : nullptr, scratch ? 256U : 0}, aside});
  }
  // One whose accesses are not known.
  void unknown(bool aside = false) { commands.push_back({&kernels_.emplace_back(unknown_), {}, aside}); }
  void join() { commands.emplace_back(); }

  std::vector<Command> commands;

 private:
  NormFromRunning unknown_;
  std::deque<NormApply> applies_;
  std::deque<Kernel> kernels_;
};

TEST(Schedule, BranchesRunSideBySideUntilAKernelThatIsNotKnown) {
  Program program;
  program.copy(0, 1);
  for (const int first : {10, 20, 30}) {
    program.copy(1, first);
    program.copy(first, first + 1);
  }
  program.unknown();
  program.copy(40, 41);
  EXPECT_EQ(longest_chain(schedule(program.commands, true)), 5);
  EXPECT_THAT(schedule(program.commands, false), testing::Each(testing::Field(&GraphNode::stream, 0)));
}

TEST(Schedule, ScratchMovesToMemoryThatIsAboutToBeOverwritten) {
  Program program;
  for (const int first : {10, 20}) {
    program.copy(1, first, 5);
    program.copy(first, first + 1);
  }
  // Its successor's result is read in between, or is its own input.
  program.copy(1, 30, 5);
  program.copy(31, 32);
  program.copy(30, 31);
  program.copy(40, 41, 6);
  program.copy(41, 40);
  const std::vector<GraphNode> nodes = schedule(program.commands, true);
  EXPECT_EQ(nodes[0].scratch.data(), Program::block(11));
  EXPECT_EQ(nodes[2].scratch.data(), Program::block(21));
  EXPECT_FALSE(ancestors_of(nodes)[2][0]);
  EXPECT_EQ(nodes[4].scratch.data(), Program::block(5));
  EXPECT_EQ(nodes[7].scratch.data(), Program::block(6));
}

TEST(Schedule, EveryPairThatSharesMemoryKeepsItsOrder) {
  std::minstd_rand random;
  for (const int blocks : {6, 40, 2000}) {
    Program program;
    std::vector<int> joins;
    std::vector<bool> asides;
    const auto any = [&] { return static_cast<int>(random() % blocks); };
    for (int join = 0; joins.size() < 300;) {
      if (random() % 20 == 0) {
        program.join();
        ++join;
      }
      const bool aside = random() % 8 == 0;
      random() % (10 + blocks / 10) == 0 ? program.unknown(aside) : program.copy(any(), any(), blocks + any(), aside);
      joins.push_back(join);
      asides.push_back(aside);
    }
    const std::vector<GraphNode> nodes = schedule(program.commands, true);
    const auto before = ancestors_of(nodes);
    std::vector<std::optional<std::vector<Access>>> accesses;
    for (const GraphNode& node : nodes) {
      auto& own = accesses.emplace_back(accesses_of(*node.kernel));
      if (own) own->push_back({Access::kUpdate, node.scratch.data(), node.scratch.size()});
    }
    for (size_t i = 0; i < nodes.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        bool must_follow = !asides[j] || asides[i] || joins[i] != joins[j];
        if (accesses[i] && accesses[j]) {
          must_follow = false;
          for (const Access& a : *accesses[i]) {
            for (const Access& b : *accesses[j]) {
              must_follow |= a.overlaps(b) && (a.kind != Access::kRead || b.kind != Access::kRead);
            }
          }
        }
        ASSERT_TRUE(before[i][j] || !must_follow) << i << " after " << j << " of " << blocks;
      }
    }
  }
}

// The kernels and the longest chains of the graphs that an IdleBackend has made.
struct GraphLengths {
  int kernels = 0;
  int as_issued = 0;
  int with_branches = 0;
} lengths;

// An emulated H100 that runs nothing, and whose memory is only addresses.
class IdleBackend final : public Backend {
 public:
  std::unique_ptr<MemorySource> create_memory_source() override {
    return simulated_memory_source(size_t{4} << 30, kGpuPaging);
  }
  DType fast_dtype() const override { return DType::kBFloat16; }
  bool has_side_stream() const override { return true; }
  ScratchNeed scratch_need(const Kernel& kernel) override { return unchecked(like_->scratch_need(kernel)); }
  bool fuses(DType dtype) override { return like_->fuses(dtype); }
  ConvFusion conv_fusion(const ConvShape& shape, DType dtype) override {
    return unchecked(like_->conv_fusion(shape, dtype));
  }
  void launch(const Kernel& /*kernel*/, std::span<std::byte> /*scratch*/) override {}
  void upload(void* /*device*/, const void* /*host*/, size_t /*bytes*/) override {}
  void download(void* host, const void* /*device*/, size_t bytes) override {
    std::fill_n(static_cast<char*>(host), bytes, 0);
  }
  void synchronize() override {}

  std::unique_ptr<Graph> make_graph(std::span<const Command> commands) override {
    const std::vector<GraphNode> nodes = schedule(commands, true);
    lengths.kernels += static_cast<int>(nodes.size());
    lengths.as_issued += longest_chain(schedule(commands, false));
    lengths.with_branches += longest_chain(nodes);
    return nullptr;
  }

 private:
  template <class Answer>
  static Answer unchecked(Answer answer) {
    answer.check = {};
    return answer;
  }

  std::unique_ptr<Backend> like_ = emulated_platform("LIKE")->open(0);
};

class IdlePlatform final : public Platform {
 public:
  std::string type() const override { return "IDLE"; }
  std::vector<PhysicalDevice> discover() override { return {{.total_memory = size_t{4} << 30}}; }
  std::unique_ptr<Backend> open(int /*index*/) override { return std::make_unique<IdleBackend>(); }
};

using Branches = EmulatedTest;

TEST_F(Branches, ShortenAYoloV8nStep) {
  register_platform(std::make_unique<IdlePlatform>());
  const DeviceScope on("idle:0");
  const auto model = detect::make_detector("yolov8n", 80);
  const optim::Sgd optimizer(model->parameters(), {.momentum = 0.9, .step = detect::step_options(DType::kBFloat16)});
  const detect::DeviceBatch batch = upload(make_batch(16, 640), DType::kBFloat16);
  Captured<std::function<void()>> step{[&] {
    detect::accumulate_gradients(*model, optimizer, batch);
    optimizer.step();
  }};
  for (int i = 0; i < 6 && lengths.kernels < 200; ++i) {
    lengths = {};
    step();
  }
  std::cout << lengths.kernels << " commands. In a row: " << lengths.with_branches << ", and " << lengths.as_issued
            << " without branches\n";
  EXPECT_LE(lengths.with_branches, lengths.as_issued - 15);
}

}  // namespace
}  // namespace berth::kernels::cuda

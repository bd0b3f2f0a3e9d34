// The allocator's C interface and PyTorch's hooks, over the fake driver.
#include "berth/allocator/c_api.h"

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "berth/allocator/trace.h"
#include "kernels/cuda/device/context.h"
#include "kernels/cuda/malloc/torch_hooks.h"
#include "tests/support/fake_gpu/server.h"
#include "tests/support/fresh_process.h"
#include "tests/support/scratch_folder.h"

// The names that PyTorch exports. This program exports them in its place.
namespace c10 {

struct SourceLocation {
  const char* function;
  const char* file;
  uint32_t line;
};

class Error : public std::exception {
 public:
  Error(SourceLocation where, std::string message);
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};
Error::Error(SourceLocation /*where*/, std::string message) : message_(std::move(message)) {}

class OutOfMemoryError : public Error {};

}  // namespace c10

namespace berth::kernels::cuda {
namespace {

using fake::client;
using fake::kGiB;
using fake::kMiB;
using fake::kPage;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

constexpr size_t kOutside = fake::kContextBytes + 128 * kMiB;
constexpr berth_pool_id kPool{1, 0};

#define EXPECT_OK(call) EXPECT_EQ(call, BERTH_OK) << berth_last_error()

void limit_pool_to(size_t bytes) {
  EXPECT_OK(berth_configure_memory(1, std::to_string(kOutside + bytes).c_str(), true));
}

void* allocate(size_t bytes, cudaStream_t stream = nullptr, int device = 0) {
  void* pointer = nullptr;
  EXPECT_OK(berth_malloc(&pointer, bytes, device, stream));
  return pointer;
}

// Returns the address that the block had.
void* allocate_and_free(size_t bytes, cudaStream_t stream = nullptr) {
  void* pointer = allocate(bytes, stream);
  EXPECT_OK(berth_free(pointer));
  return pointer;
}

std::string failure(berth_status expected, size_t bytes, cudaStream_t stream = nullptr, int device = 0) {
  void* pointer = &expected;
  EXPECT_EQ(berth_malloc(&pointer, bytes, device, stream), expected);
  EXPECT_EQ(pointer, nullptr);
  return berth_last_error();
}

berth_memory_stats stats(int device = 0) {
  berth_memory_stats result{};
  EXPECT_OK(berth_get_memory_stats(device, &result));
  return result;
}

// Null if the address is not mapped.
const fake::Client::Mapping* mapping_of(void* pointer) {
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  for (const auto& [start, mapping] : client().mappings) {
    if (start <= address && address < start + mapping.bytes) return &mapping;
  }
  return nullptr;
}

// Makes the program's own CUDA calls on one card.
class Program {
 public:
  explicit Program(int device = 0) : context_(device) {}

  cudaStream_t new_stream() const {
    const Context::Scope scope(context_);
    cudaStream_t stream = nullptr;
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    return stream;
  }
  void destroy(cudaStream_t stream) const {
    const Context::Scope scope(context_);
    cudaStreamDestroy(stream);
  }
  void capture(cudaStream_t stream, const std::function<void()>& work) const {
    const Context::Scope scope(context_);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    work();
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    cudaGraphDestroy(graph);
  }
  void capture_into(berth_pool_id pool, cudaStream_t stream, const std::function<void()>& work) const {
    EXPECT_OK(berth_begin_graph_pool(
        0, pool, [](void* asked, void* captured) { return asked == captured; }, stream));
    capture(stream, work);
    EXPECT_OK(berth_end_graph_pool(0, pool));
  }

 private:
  Context context_;
};

FRESH_TEST(CApi, TheFractionHoldsForTheWholeProcess) {
  fake::server().cards[0].total = 8 * kGiB;
  EXPECT_OK(berth_configure_memory(0.25, nullptr, true));
  EXPECT_EQ(stats().limit, 0) << "nothing is opened before the first allocation";
  std::vector<void*> blocks;
  for (void* block = nullptr; berth_malloc(&block, 16 * kMiB, 0, nullptr) == BERTH_OK;) blocks.push_back(block);
  EXPECT_THAT(berth_last_error(), AllOf(HasSubstr("GPU:0 is out of memory"), HasSubstr("the limit is too low")));
  std::atomic<size_t>& held = client().entries[0]->bytes;
  EXPECT_EQ(held, 2 * kGiB - 128 * kMiB);

  // A library loads kernels, while the pool has no more need to grow.
  for (void* block : blocks) EXPECT_OK(berth_free(block));
  held += 500 * kMiB;
  std::this_thread::sleep_for(std::chrono::milliseconds(1010));
  allocate(kMiB);
  EXPECT_EQ(held, 2 * kGiB - 128 * kMiB);
  EXPECT_OK(berth_empty_cache());
  EXPECT_EQ(stats().reserved, kPage);
  EXPECT_TRUE(fake::context_stack().empty());
}

FRESH_TEST(CApi, FragmentationFailsNoRequest) {
  limit_pool_to(256 * kMiB);
  std::vector<void*> blocks(16);
  for (void*& block : blocks) block = allocate(16 * kMiB);
  for (size_t i = 0; i < blocks.size(); i += 2) EXPECT_OK(berth_free(blocks[i]));
  client().busy = true;
  EXPECT_NE(mapping_of(allocate(128 * kMiB)), nullptr);
  EXPECT_NE(mapping_of(blocks[1]), nullptr);
}

FRESH_TEST(CApi, BadArgumentsAreRefused) {
  EXPECT_EQ(berth_configure_memory(40, nullptr, true), BERTH_INVALID_ARGUMENT);
  EXPECT_EQ(berth_configure_memory(1, "ten", true), BERTH_INVALID_ARGUMENT);
  EXPECT_EQ(berth_configure_memory(1, "1024", true), BERTH_INVALID_ARGUMENT);
  EXPECT_THAT(failure(BERTH_DEVICE_ERROR, 1, nullptr, 8), HasSubstr("there is no GPU 8"));
  EXPECT_THAT(failure(BERTH_OUT_OF_MEMORY, SIZE_MAX), HasSubstr("the request alone"));
  EXPECT_THAT(failure(BERTH_INVALID_ARGUMENT, 1, cudaStreamPerThread), HasSubstr("per-thread"));
  EXPECT_EQ(allocate(0), nullptr);
  EXPECT_OK(berth_free(nullptr));
  allocate(1, cudaStreamLegacy);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(allocate(1)) % 512, 0);
  EXPECT_EQ(berth_free(allocate_and_free(1)), BERTH_INVALID_ARGUMENT);
  EXPECT_OK(berth_configure_memory(1, nullptr, true));
  EXPECT_EQ(berth_configure_memory(0.5, nullptr, true), BERTH_INVALID_ARGUMENT);
  EXPECT_EQ(berth_end_graph_pool(0, kPool), BERTH_INVALID_ARGUMENT);
  EXPECT_EQ(berth_release_graph_pool(0, kPool), BERTH_INVALID_ARGUMENT);
}

FRESH_TEST(CApi, ATraceReplays) {
  const test::ScratchFolder folder;
  setenv("BERTH_MEMORY_TRACE_DIR", folder.path().c_str(), 1);
  allocate(3 * kMiB);
  allocate_and_free(5 * kMiB, Program().new_stream());
  std::fflush(nullptr);
  EXPECT_EQ(replay(read_trace(folder.path() / "GPU-0.csv"), {.paging = kGpuPaging}).peak_in_use, 8 * kMiB);
}

FRESH_TEST(CApiStreams, AnotherStreamsMemoryIsTakenWithAWaitOnTheDeviceOnly) {
  const Program program;
  limit_pool_to(kPage);
  cudaStream_t second = program.new_stream();
  void* first = allocate_and_free(kPage);
  client().busy = true;
  EXPECT_EQ(allocate_and_free(kPage, second), first);
  EXPECT_EQ(allocate(kPage), first);
  EXPECT_THAT(client().waits, ElementsAre(Pair(second, nullptr), Pair(nullptr, second)));
  EXPECT_TRUE(client().busy) << "the host waited";
}

FRESH_TEST(CApiStreams, ASharedBlockIsReusedOnceAllItsReadersAreDone) {
  const Program program;
  const std::vector readers{program.new_stream(), program.new_stream()};
  void* shared = allocate(kMiB);
  for (cudaStream_t reader : readers) EXPECT_OK(berth_record_stream(shared, reader));
  client().busy_streams = {readers.begin(), readers.end()};
  EXPECT_OK(berth_free(shared));
  for (cudaStream_t reader : readers) {
    EXPECT_NE(allocate(kMiB), shared);
    EXPECT_EQ(client().busy_streams.erase(reader), 1) << "the host waited";
  }
  EXPECT_EQ(allocate(kMiB), shared);
  EXPECT_OK(berth_record_stream(&shared, readers[0]));
}

FRESH_TEST(CApiStreams, ARequestWaitsForReadersRatherThanFail) {
  const Program program;
  limit_pool_to(kPage);
  cudaStream_t reader = program.new_stream();
  void* shared = allocate(kPage);
  EXPECT_OK(berth_record_stream(shared, reader));
  client().busy_streams = {reader};
  EXPECT_OK(berth_free(shared));
  EXPECT_EQ(allocate(kPage), shared);
  EXPECT_THAT(client().busy_streams, testing::IsEmpty());
}

FRESH_TEST(CApiStreams, RepeatedShapesOnTheDefaultStreamRecordNoEventAndMapNothing) {
  for (int step = 0; step < 20; ++step) {
    void* input = allocate(3 * kMiB);
    EXPECT_OK(berth_record_stream(input, nullptr));
    allocate_and_free(5 * kMiB + 1);
    EXPECT_OK(berth_free(input));
    EXPECT_EQ(std::pair(client().mappings.size(), client().events), std::pair(size_t{5}, 0));
  }
}

// The fake aborts if a destroyed stream is used.
FRESH_TEST(CApiStreams, AnyNumberOfStreamsMayComeAndGo) {
  const Program program;
  client().busy = true;
  std::vector<cudaStream_t> streams(1500);
  for (cudaStream_t& stream : streams) stream = program.new_stream();
  for (cudaStream_t stream : streams) {
    allocate_and_free(kPage, stream);
    program.destroy(stream);
  }
  EXPECT_LE(stats().reserved, 64 * kPage);
  EXPECT_EQ(client().waits.back(), std::pair(streams[1499], streams[1498])) << "it has that stream's memory";
  EXPECT_TRUE(client().busy) << "the host waited";
  EXPECT_OK(berth_empty_cache());
  EXPECT_EQ(stats().reserved, 0);
}

FRESH_TEST(CApiStreams, ThreadsFreeEachOthersBlocksAndNoTwoOverlap) {
  const Program program;
  limit_pool_to(96 * kMiB);
  const std::vector<cudaStream_t> streams{nullptr, program.new_stream(), program.new_stream()};
  std::mutex mutex;
  std::map<char*, size_t> live;
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < 500; ++i) {
      const size_t bytes = 1 + random() % (4 * kMiB);
      auto* block = static_cast<char*>(allocate(bytes, streams[random() % 3]));
      EXPECT_OK(berth_record_stream(block, streams[random() % 3]));
      std::unique_lock lock(mutex);
      const auto [at, is_new] = live.emplace(block, bytes);
      EXPECT_TRUE(is_new && (at == live.begin() || std::prev(at)->first + std::prev(at)->second <= block));
      EXPECT_TRUE(std::next(at) == live.end() || block + bytes <= std::next(at)->first);
      const auto other = std::next(live.begin(), static_cast<int>(random() % live.size()));
      if (live.size() <= 8 || other == at) continue;
      std::vector<char*> freed{live.extract(other).key()};
      if (live.size() > 8) freed.push_back(live.extract(at).key());
      lock.unlock();
      for (char* each : freed) EXPECT_OK(berth_free(each));
    }
  };
  std::vector<std::jthread> threads(4);
  for (unsigned seed = 0; seed < threads.size(); ++seed) threads[seed] = std::jthread(work, seed);
  threads.clear();
  for (const auto& [block, bytes] : live) EXPECT_OK(berth_free(block));
  EXPECT_EQ(stats().in_use, 0);
}

FRESH_TEST(CApiCards, EachReachesTheOthersPagesAndWaitsForItsStreams) {
  const Program program(1);
  void* early = allocate(kPage);
  void* other = allocate(kPage, nullptr, 1);
  for (void* block : {early, other, allocate(kPage)}) EXPECT_THAT(mapping_of(block)->cards, ElementsAre(0, 1));
  EXPECT_EQ(std::pair(stats(0).in_use, stats(1).in_use), std::pair(2 * kPage, kPage));

  cudaStream_t reader = program.new_stream();
  EXPECT_OK(berth_record_stream(early, reader));
  client().busy_streams = {reader};
  EXPECT_OK(berth_free(early));
  EXPECT_NE(allocate(kPage), early);
  client().busy_streams.clear();
  EXPECT_EQ(allocate(kPage), early);
}

FRESH_TEST(CApiCards, ASecondOneWithoutPeerAccessIsRefused) {
  fake::server().cards[7].is_t4 = true;
  allocate(kPage);
  EXPECT_THAT(failure(BERTH_INVALID_ARGUMENT, kPage, nullptr, 7), HasSubstr("Start a process for each"));
  EXPECT_THAT(fake::processes_on(fake::server().cards[7]), testing::IsEmpty());
}

FRESH_TEST(CApiGraphs, APoolKeepsItsAddressesUntilItsLastGraphAndBlockAreGone) {
  const Program program;
  limit_pool_to(8 * kPage);
  cudaStream_t stream = program.new_stream();
  void* temporary = nullptr;
  void* output = nullptr;
  program.capture_into(kPool, stream, [&] {
    temporary = allocate_and_free(2 * kPage, stream);
    EXPECT_EQ(allocate_and_free(kPage, stream), temporary);
  });
  program.capture_into(kPool, stream, [&] { output = allocate(kPage, stream); });
  EXPECT_EQ(output, temporary) << "graphs that share a pool share its memory";
  program.capture_into({2, 0}, stream, [&] { EXPECT_NE(allocate_and_free(kPage, stream), temporary); });
  EXPECT_OK(berth_release_graph_pool(0, {2, 0}));

  for (int holders = 3; holders > 0; --holders) {
    EXPECT_OK(berth_empty_cache());
    failure(BERTH_OUT_OF_MEMORY, 7 * kPage, stream);
    allocate_and_free(6 * kPage, stream);
    EXPECT_NE(mapping_of(temporary), nullptr);
    EXPECT_OK(holders > 1 ? berth_release_graph_pool(0, kPool) : berth_free(output));
  }
  allocate(8 * kPage);
}

// The fake aborts if the card is waited for during a capture.
FRESH_TEST(CApiGraphs, NothingWaitsOrRecordsDuringACapture) {
  const Program program;
  limit_pool_to(4 * kPage);
  cudaStream_t stream = program.new_stream();
  void* input = allocate(kPage);
  void* earlier = allocate(kPage, stream);
  EXPECT_OK(berth_record_stream(input, stream));
  program.capture_into(kPool, stream, [&] {
    EXPECT_OK(berth_free(input));
    EXPECT_OK(berth_free(earlier));
    void* shared = allocate(kMiB, stream);
    EXPECT_OK(berth_record_stream(shared, nullptr));
    EXPECT_OK(berth_free(shared));
    EXPECT_NE(allocate(kMiB, stream), shared);
    allocate(kPage);
    EXPECT_OK(berth_empty_cache());
    EXPECT_THAT(failure(BERTH_OUT_OF_MEMORY, kPage, stream), HasSubstr("free pages cannot move during a capture"));
    failure(BERTH_OUT_OF_MEMORY, kPage);
    EXPECT_EQ(client().events, 0);
  });
  allocate(2 * kPage, stream);
}

FRESH_TEST(CApiGraphs, ACaptureWithoutAPoolCannotAllocate) {
  const Program program;
  cudaStream_t stream = program.new_stream();
  void* earlier = allocate(kPage, stream);
  program.capture(stream, [&] {
    EXPECT_THAT(failure(BERTH_INVALID_ARGUMENT, kPage, stream), HasSubstr("Allocate before the capture"));
    EXPECT_OK(berth_free(earlier));
    EXPECT_EQ(client().events, 0);
  });
  allocate(kPage, stream);
}

FRESH_TEST(TorchHooks, ThrowPyTorchsOwnExceptionAndFollowItsCaptures) {
  EXPECT_EQ(berth_torch_attach("libm.so.6"), BERTH_INVALID_ARGUMENT);
  EXPECT_OK(berth_torch_attach(nullptr));
  limit_pool_to(kPage);
  EXPECT_THAT([] { berth_torch_malloc(2 * kPage, 0, nullptr); },
              testing::ThrowsMessage<c10::OutOfMemoryError>(
                  AllOf(testing::StartsWith("CUDA out of memory. "), HasSubstr("Verdict: the limit is too low"))));
  EXPECT_THROW(berth_torch_set_memory_fraction(0.5, 0), InvalidArgument);

  const Program program;
  cudaStream_t stream = program.new_stream();
  berth_torch_begin_pool(0, {0, 1}, [stream](cudaStream_t asked) { return asked == stream; });
  program.capture(stream, [&] { berth_torch_free(berth_torch_malloc(1, 0, stream), 1, 0, stream); });
  berth_torch_end_pool(0, {0, 1});
  berth_torch_empty_cache();
  EXPECT_EQ(stats().reserved, kPage);
  berth_torch_release_pool(0, {0, 1});
  berth_torch_empty_cache();
  EXPECT_EQ(stats().reserved, 0);
}

}  // namespace
}  // namespace berth::kernels::cuda

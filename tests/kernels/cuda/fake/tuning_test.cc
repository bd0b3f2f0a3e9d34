// Tuning on the fake server. cuBLASLt's algorithms, and the time that each takes, are scripted here.
#include <cublasLt.h>
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <set>
#include <thread>

#include "berth/allocator/allocator.h"
#include "berth/core/ops/creation.h"
#include "berth/placement/config.h"
#include "berth/placement/scope.h"
#include "berth/train/checkpoint.h"
#include "berth/train/layers.h"
#include "kernels/cuda/tuning/tuner.h"
#include "kernels/gpu_needs.h"
#include "kernels/shared/library_kernels.h"
#include "placement/platform.h"
#include "runtime/launch.h"
#include "tests/support/fake_gpu/server.h"
#include "tests/support/scratch_folder.h"

namespace {

using namespace berth;
using namespace berth::kernels;
using fake::kMiB;
using testing::Each;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;
namespace fs = std::filesystem;

struct Algorithm {
  float milliseconds = 0;
  size_t workspace = 0;
  bool fails = false;
  uint32_t reduction = CUBLASLT_REDUCTION_SCHEME_NONE;
};

struct Issued {
  size_t algorithm;
  std::byte* output;
  std::span<std::byte> workspace;
};

// In the library's order.
std::vector<Algorithm> script;
std::vector<Issued> issued;
int timings = 0;
std::function<void()> while_timing;
bool capturing = false;
bool interrupted = false;
// What a timing takes that calls no library.
float own_milliseconds = 0;
size_t issued_before_timing = 0;

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int most,
                                              cublasLtMatmulHeuristicResult_t* results, int* count) {
  const auto preferred = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    size_t written = 0;
    cublasLtMatmulPreferenceGetAttribute(preference, name, &value, sizeof value, &written);
    return value;
  };
  *count = 0;
  for (size_t i = 0; i < script.size() && *count < most; ++i) {
    if (script[i].workspace > preferred(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{})) continue;
    if ((script[i].reduction & ~preferred(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{})) != 0) continue;
    results[(*count)++] = {.algo = {{i}}, .workspaceSize = script[i].workspace};
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*, cublasLtMatrixLayout_t,
                              const void*, cublasLtMatrixLayout_t, const void*, const void* c, cublasLtMatrixLayout_t,
                              void* d, cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t) {
  const size_t index = algorithm->data[0];
  EXPECT_EQ(c, d);
  EXPECT_EQ(workspace_bytes, script[index].workspace);
  if (script[index].fails) return CUBLAS_STATUS_NOT_SUPPORTED;
  issued.push_back({index, static_cast<std::byte*>(d), {static_cast<std::byte*>(workspace), workspace_bytes}});
  return CUBLAS_STATUS_SUCCESS;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t, void*) {
  issued_before_timing = issued.size();
  return cudaSuccess;
}

// An algorithm's first run is slow, as it is when its code is loaded.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = own_milliseconds;
  if (issued.size() == issued_before_timing) return cudaSuccess;
  const size_t index = issued.back().algorithm;
  const auto runs = std::count_if(issued.begin(), issued.end(), [&](auto& call) { return call.algorithm == index; });
  *milliseconds = script[index].milliseconds + (runs == 1 ? 100.0F * index : 0);
  if (interrupted && runs != 2) *milliseconds += 5;
  ++timings;
  if (while_timing) std::exchange(while_timing, nullptr)();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace {

std::byte* const kOutput = reinterpret_cast<std::byte*>(0xC00);
std::byte* const kScratch = reinterpret_cast<std::byte*>(0xF0000000);

// The output is 64 columns of a float32 matrix that has 96.
Matmul product(bool accumulate = false, int64_t k = 4096, DType output = DType::kFloat32) {
  const Buffer input{reinterpret_cast<void*>(0xA00), DType::kBFloat16};
  return {32, 64, k, {input, k}, {input, 64}, {{kOutput, output}, 96}, false, false, accumulate};
}
constexpr size_t kOutputBytes = (31 * 96 + 64) * sizeof(float);

// Returns the algorithm that made the result.
size_t launch(Backend& backend, const Kernel& kernel = product(), size_t max_scratch = SIZE_MAX) {
  const ScratchNeed need = backend.scratch_need(kernel);
  issued.clear();
  timings = 0;
  const size_t bytes = std::min(std::max(need.wanted, need.for_tuning), max_scratch);
  backend.launch(kernel, {kScratch, bytes});
  for (const Issued& call : issued) EXPECT_LE(call.workspace.data() + call.workspace.size(), kScratch + bytes);
  EXPECT_EQ(issued.back().output, kOutput);
  return issued.back().algorithm;
}

class Tuning : public testing::Test {
 protected:
  Tuning() {
    for (const char* name : {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}) unsetenv(name);
    setenv("XDG_CACHE_HOME", caches_.path().c_str(), 1);
    fake::server().cards[kT4].is_t4 = true;
    script = {{3, kMiB}, {1, 8 * kMiB}, {2, 4 * kMiB}, {5, 0}};
  }
  ~Tuning() override {
    set_deterministic(true);
    set_tuning(std::nullopt);
  }

  // As another process would. The fake has room for 32 on each card.
  std::unique_ptr<Backend> open() {
    static int opened = 0;
    return platform_->open(2 + opened++ % 5);
  }
  size_t in_new_process(const Kernel& kernel = product(), size_t max_scratch = SIZE_MAX) {
    return launch(*open(), kernel, max_scratch);
  }

  fs::path cache_file() const { return *fs::directory_iterator(caches_.path() / "berth"); }
  static void let_win(size_t algorithm) {
    for (size_t i = 0; i < script.size(); ++i) script[i].milliseconds = i == algorithm ? 1 : 2;
  }

  static Device gpu(int index) {
    [[maybe_unused]] static const bool registered =
        (register_platform(std::unique_ptr<Platform>(berth_platform())), true);
    return Device(fmt::format("gpu:{}", index));
  }

  static constexpr int kT4 = fake::kMaxCards - 1;
  const test::ScratchFolder caches_;
  const std::unique_ptr<Platform> platform_{berth_platform()};
  const TrainingScope training_;
  const RunLength length_{kStepsThatRepayTuning};
};

TEST_F(Tuning, TheFastestWinsAndIsTimedOnce) {
  const auto backend = open();
  const ScratchNeed before = backend->scratch_need(product());
  EXPECT_EQ(std::tuple(before.least, before.wanted, before.for_tuning), std::tuple(0, kMiB, 8 * kMiB));
  EXPECT_EQ(launch(*backend), 1U);
  EXPECT_GT(timings, 0);

  const ScratchNeed after = backend->scratch_need(product());
  EXPECT_EQ(std::tuple(after.least, after.wanted, after.for_tuning), std::tuple(0, 8 * kMiB, 0));
  EXPECT_EQ(launch(*backend), 1U);
  EXPECT_THAT(issued, SizeIs(1));
  EXPECT_EQ(launch(*backend, product(), 5 * kMiB), 2U);
  EXPECT_EQ(launch(*backend, product(), 0), 3U);
}

TEST_F(Tuning, AFusedKernelThatIsSlowerGivesWayInLaterProcessesAndCheckpointsToo) {
  script = {{3}};
  const auto fuses = [](Backend& backend, int size, bool has_memory = true) {
    const ConvShape shape{16, 32, 32, 1, {size, size}, {size, size}};
    const CheckNeed check = backend.conv_fusion(shape, DType::kBFloat16).check;
    const size_t bytes = has_memory ? std::max(check.bytes, check.for_tuning) : check.bytes;
    if (bytes != 0) backend.check_fusion(shape, DType::kBFloat16, {kScratch, bytes});
    const ConvFusion fusion = backend.conv_fusion(shape, DType::kBFloat16);
    EXPECT_EQ(fusion.check.bytes, 0U);
    EXPECT_EQ(fusion.forward, fusion.weight_parts > 0);
    return fusion.forward;
  };
  const auto backend = open();
  own_milliseconds = 2;
  EXPECT_TRUE(fuses(*backend, 40));
  own_milliseconds = 4;
  EXPECT_TRUE(fuses(*backend, 60, false));
  EXPECT_FALSE(fuses(*backend, 80));
  own_milliseconds = 2;
  EXPECT_FALSE(fuses(*open(), 80));

  set_tuning(false);
  const auto resumed = open();
  EXPECT_TRUE(fuses(*resumed, 80));
  resumed->use_kernel_choices(backend->kernel_choices());
  EXPECT_FALSE(fuses(*resumed, 80));
}

TEST_F(Tuning, WithinNoiseLessWorkspaceWins) {
  script = {{1, 8 * kMiB}, {1.01, 4 * kMiB}, {1.02, kMiB}, {1.1, 0}};
  EXPECT_EQ(in_new_process(), 2U);
}

TEST_F(Tuning, AnAccumulatedOutputIsWrittenOnce) {
  EXPECT_EQ(in_new_process(product(true)), 1U);
  issued.pop_back();
  ASSERT_THAT(issued, testing::Not(IsEmpty()));
  EXPECT_THAT(issued, Each(Field(&Issued::output, kScratch)));
  for (const Issued& call : issued) {
    EXPECT_GE(call.workspace.data(), kScratch + kOutputBytes);
    EXPECT_EQ((call.workspace.data() - kScratch) % 256, 0);
  }

  EXPECT_EQ(in_new_process(product(true, 8192), kOutputBytes - 1), 3U);
  EXPECT_THAT(issued, SizeIs(1));
}

TEST_F(Tuning, FailingCandidatesAreLeftOutForGood) {
  script[0].fails = script[1].fails = true;
  EXPECT_EQ(in_new_process(), 2U);
  EXPECT_EQ(in_new_process(product(), 2 * kMiB), 3U);

  script[2].fails = script[3].fails = true;
  EXPECT_THAT([&] { in_new_process(product(true)); }, testing::ThrowsMessage<DeviceError>(HasSubstr("NOT_SUPPORTED")));
  script[1].fails = false;
  EXPECT_EQ(in_new_process(product(true)), 1U);
}

TEST_F(Tuning, WithoutTimingARefusedKernelGivesWayToTheNext) {
  const TrainingScope inference(false);
  script = {{.fails = true}, {.fails = true}, {}};
  EXPECT_EQ(in_new_process(), 2U);
  EXPECT_EQ(in_new_process(product(false, 8)), 2U);
  EXPECT_EQ(in_new_process(product(true)), 2U);
  script[2].fails = true;
  EXPECT_THROW(in_new_process(), DeviceError);
}

TEST_F(Tuning, OnlyAShapesFirstLaunchSaysThatItLoadsCode) {
  const auto backend = open();
  EXPECT_TRUE(backend->scratch_need(product()).loads_code);
  launch(*backend);
  EXPECT_FALSE(backend->scratch_need(product()).loads_code);
}

TEST_F(Tuning, CodeThatIsLoadedComesOutOfAPoolAtItsLimit) {
  Allocator& allocator = gpu(5).allocator();
  allocator.deallocate(allocator.allocate(1));
  const AllocatorStats empty = allocator.stats();
  allocator.deallocate(allocator.allocate(empty.limit - empty.outside - 2 * kMiB));
  while_timing = [] { fake::client().entries[5]->bytes += 100 * kMiB; };
  runtime::launch(gpu(5), product());
  const AllocatorStats after = allocator.stats();
  EXPECT_EQ(after.outside, empty.outside + 100 * kMiB);
  EXPECT_LE(after.reserved + after.outside, after.limit);
}

TEST_F(Tuning, AChoiceMadeInLittleMemoryBindsOnlyThoseWithAsLittle) {
  EXPECT_EQ(in_new_process(product(), 5 * kMiB), 2U);
  let_win(0);
  EXPECT_EQ(in_new_process(product(), 6 * kMiB), 2U);
  EXPECT_EQ(in_new_process(), 0U);
}

TEST_F(Tuning, ALeaderThatDidNotFitKeepsItsPlace) {
  script = {{1, 8 * kMiB}, {3, 0}, {2, kMiB}};
  const auto backend = open();
  EXPECT_EQ(launch(*backend, product(), kMiB), 2U);
  EXPECT_EQ(launch(*backend), 0U);
}

TEST_F(Tuning, InferenceTinyCallsAndCapturesAreNotTimed) {
  const auto backend = open();
  const auto expect_ranking = [&](const Kernel& kernel) {
    EXPECT_EQ(launch(*backend, kernel), 0U);
    EXPECT_EQ(timings, 0);
  };
  expect_ranking(product(false, 64));
  capturing = true;
  expect_ranking(product());
  capturing = false;

  EXPECT_EQ(in_new_process(), 1U);
  {
    const TrainingScope inference(false);
    expect_ranking(product());
  }
  configure({.gpu_options = {.tune = false}});
  expect_ranking(product());
  configure({.gpu_options = {.tune = true}});

  EXPECT_EQ(launch(*backend), 1U);
  const TrainingScope inference(false);
  EXPECT_EQ(launch(*backend), 1U);
}

TEST_F(Tuning, AShortRunTimesNothingAndIgnoresTheCacheUnlessTuningIsDemanded) {
  EXPECT_EQ(in_new_process(), 1U);
  {
    const RunLength short_run(kStepsThatRepayTuning - 1);
    for (const Matmul& kernel : {product(), product(true)}) {
      EXPECT_EQ(open()->scratch_need(kernel).for_tuning, 0U);
      EXPECT_EQ(gpu_scratch_at_most(kernel).for_tuning, 0U);
      EXPECT_EQ(in_new_process(kernel), 0U);
      EXPECT_EQ(timings, 0);
    }
    configure({.gpu_options = {.tune = true}});
    EXPECT_EQ(in_new_process(product(true)), 1U);
    EXPECT_GT(timings, 0);
    set_tuning(std::nullopt);
  }
  EXPECT_EQ(in_new_process(), 1U);
  std::jthread([&] {
    const TrainingScope of_no_stated_length;
    EXPECT_EQ(in_new_process(), 0U);
  }).join();
}

TEST_F(Tuning, ASharedCardIsTimedOnlyOnDemandAndNeverForTheCache) {
  EXPECT_EQ(in_new_process(product(true)), 1U);
  const std::string cached = test::contents_of(cache_file());
  fake::Process& other = fake::server().cards[6].add_process(fake::kMadeUpPid, kMiB);
  const auto backend = platform_->open(6);
  EXPECT_EQ(backend->scratch_need(product()).for_tuning, 0U);
  EXPECT_EQ(launch(*backend), 0U);
  EXPECT_EQ(timings, 0);
  EXPECT_EQ(launch(*backend, product(true)), 1U);

  configure({.gpu_options = {.tune = true}});
  EXPECT_EQ(launch(*platform_->open(6)), 1U);
  EXPECT_EQ(test::contents_of(cache_file()), cached);

  // A desktop is no reason not to tune.
  other.draws_only = true;
  set_tuning(std::nullopt);
  EXPECT_EQ(launch(*platform_->open(6)), 1U);
  EXPECT_NE(test::contents_of(cache_file()), cached);
  other.pid = 0;
}

TEST_F(Tuning, LoadFromAHiddenProcessCountsAsSharing) {
  fake::server().cards[6].load = 90;
  const auto backend = platform_->open(6);
  fake::server().cards[6].load = 0;
  EXPECT_EQ(launch(*backend), 0U);
  EXPECT_EQ(timings, 0);
}

TEST_F(Tuning, TimesAreDiscardedIfAProcessArrivesMeanwhile) {
  fake::Process* other = nullptr;
  while_timing = [&] { other = &fake::server().cards[6].add_process(fake::kMadeUpPid, kMiB); };
  EXPECT_EQ(launch(*platform_->open(6)), 0U);
  other->pid = 0;
  EXPECT_EQ(test::contents_of(cache_file()), "");
}

TEST_F(Tuning, TimesThatDisagreeAreDiscardedAndEndTheTuning) {
  const auto backend = open();
  interrupted = true;
  EXPECT_EQ(launch(*backend), 0U);
  interrupted = false;
  EXPECT_EQ(launch(*backend, product(true)), 0U);
  EXPECT_EQ(timings, 0);
  EXPECT_EQ(test::contents_of(cache_file()), "");
}

TEST_F(Tuning, ShapesThatNeverRepeatAreNotTimedForEver) {
  const auto backend = open();
  for (size_t i = 0; i < cuda::Tuner::kMaxShapes; ++i) ASSERT_EQ(launch(*backend, product(false, 4096 + 8 * i)), 1U);
  EXPECT_EQ(launch(*backend, product(true)), 0U);
  EXPECT_EQ(timings, 0);
  EXPECT_EQ(launch(*backend), 1U);
}

TEST_F(Tuning, SplitSumsStayInFloat32AndInOrderUnlessAllowed) {
  script = {{4},
            {3, 0, false, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
            {2, 0, false, CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE},
            {1, 0, false, CUBLASLT_REDUCTION_SCHEME_INPLACE}};
  const auto backend = open();
  EXPECT_EQ(launch(*backend), 2U);
  configure({.gpu_options = {.deterministic = false}});
  EXPECT_EQ(launch(*backend), 3U);
  EXPECT_EQ(launch(*backend, product(false, 4096, DType::kBFloat16)), 1U);
  configure({.gpu_options = {.deterministic = true}});
  EXPECT_EQ(launch(*backend), 2U);
}

TEST_F(Tuning, LaterProcessesTakeTheCachedChoice) {
  EXPECT_EQ(in_new_process(), 1U);
  let_win(2);
  const auto later = open();
  EXPECT_EQ(later->scratch_need(product()).for_tuning, 0U);
  EXPECT_EQ(launch(*later), 1U);
  EXPECT_THAT(issued, SizeIs(1));

  EXPECT_EQ(launch(*platform_->open(kT4)), 2U);
  script.push_back({9});
  EXPECT_EQ(in_new_process(), 2U);
}

TEST_F(Tuning, OfTwoProcessesThatTimeAtOnceTheFirstToFinishDecides) {
  const auto other = open();
  while_timing = [&] {
    let_win(2);
    EXPECT_EQ(launch(*other), 2U);
    let_win(1);
  };
  EXPECT_EQ(in_new_process(), 2U);
}

TEST_F(Tuning, ManyWritersAgree) {
  std::vector<cuda::PlanOrders> seen(6);
  {
    std::vector<std::jthread> writers;
    writers.reserve(seen.size());
    for (size_t writer = 0; writer < seen.size(); ++writer) {
      writers.emplace_back([&, writer] {
        cuda::ChoiceFile file(caches_.path(), "card");
        for (int i = 0; i < 200; ++i) seen[writer][std::to_string(i)] = file.store(std::to_string(i), {writer});
      });
    }
  }
  EXPECT_THAT(seen, Each(cuda::parse_orders(test::contents_of(caches_.path() / "card"), "card")));
}

TEST_F(Tuning, ADamagedOrForeignCacheIsPassedOverAndGoesOnWorking) {
  in_new_process();
  const std::string good = test::contents_of(cache_file());
  std::string altered = good;
  altered[altered.find('=') + 2] = '3';
  const cuda::PlanOrders orders = cuda::parse_orders(good, cache_file().filename().string());
  ASSERT_THAT(orders, SizeIs(1));
  for (const std::string& text : {good.substr(0, good.size() - 5), altered, cuda::format_orders(orders, "another card"),
                                  std::string("\x89PNG\0\0 = 1 #\n #", 15)}) {
    caches_.write(cache_file(), text);
    let_win(2);
    EXPECT_EQ(in_new_process(), 2U);
    let_win(3);
    EXPECT_EQ(in_new_process(), 2U);
  }
  caches_.write(cache_file(), cuda::format_orders({{orders.begin()->first, {77}}}, cache_file().filename().string()));
  EXPECT_EQ(in_new_process(), 0U);
}

TEST_F(Tuning, WithoutACacheOnlyANondeterministicProcessTimes) {
  const auto expect_no_cache = [&] {
    configure({.gpu_options = {.deterministic = true}});
    EXPECT_EQ(open()->scratch_need(product()).for_tuning, 0U);
    EXPECT_EQ(in_new_process(), 0U);
    configure({.gpu_options = {.deterministic = false}});
    EXPECT_EQ(in_new_process(), 1U);
    EXPECT_GT(timings, 0);
  };
  in_new_process(product(true));
  fs::resize_file(cache_file(), cuda::ChoiceFile::kMaxBytes);
  expect_no_cache();
  setenv("XDG_CACHE_HOME", caches_.write("not a folder", "").c_str(), 1);
  expect_no_cache();
  unsetenv("XDG_CACHE_HOME");
  unsetenv("HOME");
  expect_no_cache();
}

// One training step of a layer. Returns the algorithms that made its products.
std::set<size_t> train(const nn::Linear& layer, int64_t rows) {
  const TrainingScope left_to_the_ops(false);
  const auto step = [&] {
    issued.clear();
    layer(empty({rows, 256})).backward(empty({rows, 256}));
  };
  step();
  step();
  std::set<size_t> used;
  for (const Issued& call : issued) used.insert(call.algorithm);
  return used;
}

TEST_F(Tuning, ACheckpointBringsItsChoicesBackWhateverTheCacheSays) {
  const fs::path path = caches_.path() / "last.safetensors";
  const auto on = [&](int card, const auto& work) {
    const DeviceScope scope(gpu(card));
    nn::Linear layer(256, 256);
    optim::Sgd optimizer(layer.parameters(), {});
    work(layer, Optimizers{optimizer});
  };
  on(2, [&](nn::Linear& layer, const Optimizers& optimizers) {
    EXPECT_THAT(train(layer, 128), ElementsAre(1));
    save_checkpoint(path, layer, optimizers, {{"step", "2"}});
  });
  fs::remove(cache_file());
  let_win(2);
  on(3, [&](nn::Linear& layer, const Optimizers& optimizers) {
    EXPECT_THAT(train(layer, 128), ElementsAre(2));
    EXPECT_EQ(load_checkpoint(path, layer, optimizers), (Metadata{{"step", "2"}}));
    EXPECT_THAT(train(layer, 128), ElementsAre(1));
  });
  // Choices that a resumed run has not used yet go into its checkpoints too.
  on(4, [&](nn::Linear& layer, const Optimizers& optimizers) {
    load_checkpoint(path, layer, optimizers);
    save_checkpoint(path, layer, optimizers);
  });
  on(5, [&](nn::Linear& layer, const Optimizers& optimizers) {
    load_checkpoint(path, layer, optimizers);
    EXPECT_THAT(train(layer, 128), ElementsAre(1));
  });
  on(kT4, [&](nn::Linear& layer, const Optimizers& optimizers) {
    load_checkpoint(path, layer, optimizers);
    EXPECT_THAT(train(layer, 128), ElementsAre(2));
  });
}

TEST_F(Tuning, ADryRunTimesNothingAndPredictsThePeak) {
  const auto peak_on = [](const Device& device) {
    const DeviceScope on(device);
    train(nn::Linear(256, 256), 512);
    return device.allocator().stats().peak_reserved;
  };
  timings = 0;
  const size_t predicted = peak_on(dry_run_device(gpu(0)));
  EXPECT_EQ(timings, 0);
  EXPECT_LE(peak_on(gpu(0)), predicted);
  EXPECT_GT(timings, 0);
  EXPECT_GE(gpu_scratch_at_most(product(true)).for_tuning, 32 * kMiB + kOutputBytes);
}

TEST_F(Tuning, TakesOnlyMemoryThatIsFree) {
  Allocator& allocator = gpu(1).allocator();
  allocator.deallocate(allocator.allocate(1));
  const AllocatorStats empty = allocator.stats();
  const Block nearly_all = allocator.allocate(empty.limit - empty.outside - 6 * kMiB);
  static int evictions = 0;
  allocator.set_relief([](Allocator&) { return ++evictions < 0; });

  runtime::launch(gpu(1), product());
  EXPECT_EQ(issued.back().algorithm, 2U);
  EXPECT_EQ(evictions, 0);
  allocator.deallocate(nearly_all);
}

}  // namespace

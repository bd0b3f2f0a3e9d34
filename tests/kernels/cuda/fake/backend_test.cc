// The platform and back end over two of the fake server's cards. The calls that issue work are defined here, so that it
// can be followed; descriptors and cuDNN's planning are the real ones. Nothing is computed.
#include <cublasLt.h>
#include <cuda.h>
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cstring>
#include <map>
#include <thread>

#include "berth/host/log.h"
#include "berth/placement/config.h"
#include "kernels/cuda/device/staging.h"
#include "kernels/cuda/fused/tile_product.h"
#include "kernels/cuda/kernels/entry_points.h"
#include "kernels/cuda/kernels/geometry.h"
#include "kernels/shared/elementwise/elementwise.h"
#include "kernels/shared/norm/batch_norm.h"
#include "kernels/shared/reduction/reductions.h"
#include "tests/kernels/cuda/conv_shapes.h"
#include "tests/support/emulated_gpu/h100.h"
#include "tests/support/fake_gpu/server.h"
#include "tests/support/scratch_folder.h"

// The types behind CUDA's handles.
struct cublasLtContext {
  CUcontext context;
};
struct cudnnContext {
  CUcontext context;
  cudaStream_t stream = nullptr;
};

namespace {

using namespace berth;
using namespace berth::kernels;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

constexpr size_t kGemmWorkspace = 4 << 20;

// What this thread has issued.
thread_local std::vector<std::string> calls;
// What each of its reductions was given.
thread_local std::vector<const unsigned*> tickets;
// The last operands that it bound, which cuDNN does not give back.
thread_local int64_t bound_ids[3];
thread_local void* bound_data[3];
std::map<const void*, std::string>& registered_functions() {
  static std::map<const void*, std::string> names;
  return names;
}
const void* pinned = nullptr;
bool relay_fails = false;

CUcontext current() { return fake::context_stack().empty() ? nullptr : fake::context_stack().back(); }

void issue(cudaStream_t stream, std::string call) {
  ASSERT_NE(stream, nullptr) << call << " went to the default stream";
  EXPECT_EQ(stream->context, current()) << call << " was issued with the wrong context current";
  if (fake::issue(stream, call)) calls.push_back(std::move(call));
}

uintptr_t number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

// The code that nvcc generates calls this for each GPU function when the program starts.
void __cudaRegisterFunction(void** /*module*/, const char* handle, char* /*device*/, const char* name, ...) {
  registered_functions()[handle] = name;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  issue(stream, "destroy");
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  issue(stream, "wait");
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  attributes->type = address == pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  issue(stream, kind == cudaMemcpyHostToDevice ? "upload" : "download");
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared,
                             cudaStream_t stream) {
  if (function == cuda::relay_entry_point()) {
    if (relay_fails) **static_cast<unsigned**>(arguments[1]) = 1;
    issue(stream, "relay");
    return cudaSuccess;
  }
  if (const std::string& name = registered_functions().at(function); name.find("fused_conv") != std::string::npos) {
    const auto& fused = *static_cast<const cuda::FusedGrid*>(arguments[1]);
    EXPECT_EQ(std::tuple(grid.x, grid.y, block.x, shared),
              std::tuple(fused.blocks, fused.channel_blocks, fused.threads, fused.shared_bytes));
    tickets.push_back(static_cast<const cuda::FusedMemory*>(arguments[2])->tickets);
    const char* pass = name.find("Backward") != std::string::npos ? "backward" : "forward";
    issue(stream, fmt::format("{} on {} by {} blocks", pass, grid.x, grid.y));
    return cudaSuccess;
  }
  // Threads find their place from the second argument, so it must agree with the launch.
  const auto& geometry = *static_cast<const cuda::Geometry*>(arguments[1]);
  EXPECT_EQ(std::tuple(grid.x, grid.y, block.x, block.y),
            std::tuple(geometry.row_blocks, geometry.unit_blocks, geometry.tile_units, geometry.tile_rows));
  for (const char* kind : {"empty", "map", "indexed", "sums", "partial_sums", "total_sums"}) {
    const std::string mangled = fmt::format("{}{}", std::strlen(kind), kind);
    if (registered_functions().at(function).find(mangled) == std::string::npos) continue;
    issue(stream, kind);
    if (mangled == "4sums") tickets.push_back(*static_cast<unsigned**>(arguments[3]));
  }
  return fake::server().cards[current() - fake::client().contexts].launch_failure;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = new cublasLtContext{current()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  EXPECT_EQ(handle->context, current());
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

// There are two algorithms, and the better one needs workspace.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t /*operation*/,
                                              cublasLtMatrixLayout_t /*a*/, cublasLtMatrixLayout_t /*b*/,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
                                              cublasLtMatmulPreference_t preference, int /*most*/,
                                              cublasLtMatmulHeuristicResult_t* results, int* count) {
  EXPECT_EQ(handle->context, current());
  uint64_t limit = 0;
  size_t written = 0;
  results[0].state = cublasLtMatmulPreferenceGetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &limit,
                                                          sizeof limit, &written);
  results[0].algo.data[0] = results[0].workspaceSize = limit >= kGemmWorkspace ? kGemmWorkspace : 0;
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* /*workspace*/, size_t workspace_bytes,
                              cudaStream_t stream) {
  size_t written = 0;
  const auto matrix = [&](const void* data, cublasLtMatrixLayout_t layout) {
    int64_t sizes[3] = {};
    int64_t* size = sizes;
    for (const auto name : {CUBLASLT_MATRIX_LAYOUT_ROWS, CUBLASLT_MATRIX_LAYOUT_COLS, CUBLASLT_MATRIX_LAYOUT_LD}) {
      cublasLtMatrixLayoutGetAttribute(layout, name, size++, sizeof *size, &written);
    }
    return fmt::format("{:x}[{}x{}/{}]", number(data), sizes[0], sizes[1], sizes[2]);
  };
  const auto prime = [&](cublasLtMatmulDescAttributes_t name) {
    int32_t value = 0;
    cublasLtMatmulDescGetAttribute(operation, name, &value, sizeof value, &written);
    return value == CUBLAS_OP_T ? "'" : "";
  };
  EXPECT_EQ(workspace_bytes, algorithm->data[0]);
  issue(stream, fmt::format("{} = {} {}{} {}{} + {} {} in {}", matrix(d, d_layout), *static_cast<const float*>(alpha),
                            matrix(a, a_layout), prime(CUBLASLT_MATMUL_DESC_TRANSA), matrix(b, b_layout),
                            prime(CUBLASLT_MATMUL_DESC_TRANSB), *static_cast<const float*>(beta), matrix(c, c_layout),
                            workspace_bytes));
  return CUBLAS_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext{current()};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  EXPECT_EQ(handle->context, current());
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

decltype(cudnnBackendSetAttribute) __real_cudnnBackendSetAttribute;

// Where the back end gives a handle, cuDNN gets the described card.
cudnnStatus_t __wrap_cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                              cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  const auto describe_card = [&](cudnnBackendAttributeName_t attribute) {
    cudnnBackendDescriptor_t card = cuda::described_h100().get();
    return __real_cudnnBackendSetAttribute(descriptor, attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &card);
  };
  if (name == CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS) std::memcpy(bound_ids, values, sizeof bound_ids);
  if (name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS) std::memcpy(bound_data, values, sizeof bound_data);
  if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE) return describe_card(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
  if (name == CUDNN_ATTR_ENGINEHEUR_MODE) describe_card(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
  return __real_cudnnBackendSetAttribute(descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t /*plan*/,
                                  cudnnBackendDescriptor_t pack) {
  int64_t count = 0;
  void* workspace = nullptr;
  cudnnBackendGetAttribute(pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &count, &workspace);
  std::string call;
  for (int i = 0; i < 3; ++i) call += fmt::format("{}={:x} ", static_cast<char>(bound_ids[i]), number(bound_data[i]));
  issue(handle->stream, fmt::format("{}workspace={:x}", call, number(workspace)));
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace {

Buffer at(uintptr_t address, DType dtype = DType::kBFloat16) { return {reinterpret_cast<void*>(address), dtype}; }

// Returns the calls that a kernel turns into.
std::vector<std::string> launch(Backend& backend, const Kernel& kernel, size_t ScratchNeed::*size) {
  const ScratchNeed need = backend.scratch_need(kernel);
  calls.clear();
  backend.launch(kernel, {need.*size == 0 ? nullptr : reinterpret_cast<std::byte*>(0xF0000000), need.*size});
  return calls;
}

const Matmul kProduct{5, 3, 7, {at(0xA00), 8}, {at(0xB00), 9}, {at(0xC00), 4}, false, true, true};

ConvForward sliced_convolution(int batch, DType dtype = DType::kFloat16) {
  const ConvAxis axis = cuda::conv_axis(8, 3, 1, 1);
  static const float bias[32] = {};
  return {{batch, 16, 32, 1, axis, axis}, {at(0xA00, dtype), 48}, at(0xB00, dtype), bias, {at(0xC00, dtype), 32}};
}

class MockCards : public testing::Test {
 protected:
  MockCards() {
    for (const char* name : {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "BERTH_GPU_DISABLE"}) unsetenv(name);
    relay_fails = false;
    fake::reset();
    fake::server().card_count = 2;
    t4_.is_t4 = true;
    t4_.total = 16 * fake::kGiB;
  }
  ~MockCards() override {
    EXPECT_THAT(fake::context_stack(), IsEmpty());
    EXPECT_EQ(contexts_[0].holders + contexts_[1].holders, 0);
  }

  fake::Card& t4_ = fake::server().cards[1];
  CUctx_st* const contexts_ = fake::client().contexts;
  const std::unique_ptr<Platform> platform_{berth_platform()};
};

template <class... K>
void expect_compiled(TypeList<K...> /*kernels*/) {
  for (const cuda::EntryPoints& functions : {cuda::entry_points(K())...}) {
    EXPECT_TRUE(registered_functions().contains(functions.first.function));
    EXPECT_TRUE(functions.second.function == nullptr || registered_functions().contains(functions.second.function));
  }
}

// A family that no source compiles does not link, so a few stand for all.
TEST_F(MockCards, SharedKernelsAreInTheModule) {
  expect_compiled(decltype(ElementwiseKernels() + ReductionKernels() + BatchNormKernels() + SpatialKernels())());
}

TEST_F(MockCards, DiscoveryCreatesNoContext) {
  const std::vector<PhysicalDevice> devices = platform_->discover();
  ASSERT_EQ(devices.size(), 2U);
  EXPECT_EQ(devices[1].description, "device: 1, name: Tesla T4, pci bus id: 0000:1b:00.0, compute capability: 7.5");
  EXPECT_EQ(devices[1].total_memory, size_t{16} << 30);
  EXPECT_THAT(devices[0].peers, ElementsAre(1));
  EXPECT_THAT(devices[1].peers, IsEmpty());
  EXPECT_EQ(fake::server().cards[0].contexts_made + t4_.contexts_made, 0);
}

TEST_F(MockCards, OpeningProvesTheCard) {
  calls.clear();
  EXPECT_EQ(platform_->open(0)->fast_dtype(), DType::kBFloat16);
  EXPECT_THAT(calls, ElementsAre("empty", "wait", "wait", "wait", "destroy", "destroy"));
  EXPECT_EQ(platform_->open(1)->fast_dtype(), DType::kFloat16);

  EXPECT_THAT([&] { platform_->open(2); }, ThrowsMessage<DeviceError>(HasSubstr("from 0 to 1")));
  t4_.launch_failure = cudaErrorNoKernelImageForDevice;
  EXPECT_THAT([&] { platform_->open(1); },
              ThrowsMessage<DeviceError>(AllOf(HasSubstr("capability is 7.5"), HasSubstr("CMAKE_CUDA_ARCHITECTURES"))));
  t4_.mode = CU_COMPUTEMODE_PROHIBITED;
  EXPECT_THAT([&] { platform_->open(1); }, ThrowsMessage<DeviceError>(HasSubstr("exclusive mode")));
}

TEST_F(MockCards, CopiesWaitOnlyWhenTheyMust) {
  const auto backend = platform_->open(0);
  int values[] = {1, 2, 3, 0};
  pinned = &values[1];
  calls.clear();
  backend->upload(&values[3], &values[0], sizeof(int));
  backend->upload(&values[3], &values[1], sizeof(int));
  backend->download(&values[2], &values[3], sizeof(int));
  EXPECT_THAT(calls, ElementsAre("upload", "upload", "download", "wait"));
  EXPECT_THAT(values, ElementsAre(1, 2, 2, 2));
  EXPECT_EQ(fake::client().pinned_buffers, 2);  // The fault word, and one for staging.
}

TEST_F(MockCards, LargeUploadsGoThroughPinnedBuffersWithoutWaiting) {
  auto backend = platform_->open(0);
  std::string host(cuda::Staging::kBufferBytes + 3, 'a');
  host.back() = 'z';
  std::string device(host.size(), ' ');
  calls.clear();
  backend->upload(device.data(), host.data(), host.size());
  EXPECT_TRUE(device == host);
  EXPECT_THAT(calls, ElementsAre("upload", "upload"));
  EXPECT_EQ(fake::client().pinned_buffers, 2);

  // A wait for an event ends the fake's busy state.
  fake::client().busy = true;
  for (size_t i = 1; i < cuda::Staging::kMaxBuffers; ++i) backend->upload(device.data(), host.data(), 1 << 20);
  EXPECT_TRUE(fake::client().busy);
  backend->upload(device.data(), host.data(), 1 << 20);
  EXPECT_FALSE(fake::client().busy);
  EXPECT_EQ(fake::client().pinned_buffers, 1 + cuda::Staging::kMaxBuffers);
  backend.reset();
  EXPECT_EQ(fake::client().pinned_buffers, 0);
}

TEST_F(MockCards, TimestampsAreEventsInTheStream) {
  const auto backend = platform_->open(1);
  const int events = fake::client().events;
  calls.clear();
  fake::client().busy = true;
  auto begin = backend->timestamp();
  backend->launch(Upsample{{900, 4100}}, {});
  const auto end = backend->timestamp();
  EXPECT_FALSE(end->reached());
  EXPECT_THAT(calls, ElementsAre("map"));
  EXPECT_DOUBLE_EQ(end->seconds_since(*begin), 0.001);
  EXPECT_TRUE(end->reached());
  begin.reset();
  EXPECT_EQ(fake::client().events, events + 1);
}

TEST_F(MockCards, EachKernelNamesItsLibrary) {
  const auto backend = platform_->open(0);
  ConvForward pointwise = sliced_convolution(1);
  pointwise.shape.y = pointwise.shape.x = cuda::conv_axis(8, 1, 1, 0);
  EXPECT_EQ(backend->library(kProduct), "cuBLASLt");
  EXPECT_EQ(backend->library(pointwise), "cuBLASLt");
  EXPECT_EQ(backend->library(sliced_convolution(1)), "cuDNN");
  EXPECT_EQ(backend->library(Upsample{}), "Berth CUDA");
}

TEST_F(MockCards, SharedKernelsLaunchByKind) {
  const auto backend = platform_->open(0);
  EXPECT_THAT(launch(*backend, Upsample{{900, 4100}}, &ScratchNeed::least), ElementsAre("map"));
  EXPECT_THAT(launch(*backend, Upsample{{0, 16}}, &ScratchNeed::least), IsEmpty());
  EXPECT_THAT(launch(*backend, NormFromRunning{{70}}, &ScratchNeed::least), ElementsAre("indexed"));
  EXPECT_THAT(launch(*backend, SumRows{{900, 16}}, &ScratchNeed::least), ElementsAre("sums"));
  EXPECT_THAT(launch(*backend, SumRows{{0, 16}}, &ScratchNeed::least), ElementsAre("sums"));
  EXPECT_THROW(backend->launch(SumRows{{900, 16}}, {}), InvalidArgument);
}

// Of a graph of two of Berth's kernels, a product, two more, one aside, and one after the join.
int dependent_launches_on(Backend& backend) {
  const Upsample upsample{{900, 16}};
  const Kernel own = upsample;
  const Kernel product = kProduct;
  const Command commands[] = {{&own}, {&own}, {&product}, {&own}, {&own}, {.kernel = &own, .aside = true}, {}, {&own}};
  backend.make_graph(commands);
  fake::client().dependent_launches = 0;
  backend.make_graph(commands);
  for (int i = 0; i < 2; ++i) backend.launch(own, {});
  return fake::client().dependent_launches;
}

TEST_F(MockCards, OnlyAKernelThatFollowsOneOfBerthsInAGraphIsLaunchedDependently) {
  EXPECT_EQ(dependent_launches_on(*platform_->open(0)), 2);
  EXPECT_EQ(dependent_launches_on(*platform_->open(1)), 0);
  setenv("BERTH_GPU_DISABLE", "dependent_launch", 1);
  EXPECT_EQ(dependent_launches_on(*platform_->open(0)), 0);
  unsetenv("BERTH_GPU_DISABLE");
  fake::server().newest_code = 80;
  EXPECT_EQ(dependent_launches_on(*platform_->open(0)), 0);
}

TEST_F(MockCards, DependentLaunchThatFailsItsCheckIsNotUsed) {
  std::vector<std::string> warnings;
  const LogSink outer = set_log_sink([&](LogLevel /*level*/, std::string_view text) { warnings.emplace_back(text); });
  relay_fails = true;
  EXPECT_EQ(dependent_launches_on(*platform_->open(0)), 0);
  set_log_sink(outer);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("Dependent launch failed its check")));
}

TEST_F(MockCards, SumsThatMayRunAtOnceHaveTicketsOfTheirOwn) {
  const SumRows sum{{900, 16}};
  const Kernel kernel = sum;
  std::vector<std::byte> scratch(1 << 16);
  const Command commands[] = {{&kernel, scratch, true}, {&kernel, scratch}, {}};
  // More rounds than a card has sets, so a back end must give its own back.
  for (int round = 0; round < 10; ++round) {
    const std::unique_ptr<Backend> backends[] = {platform_->open(0), platform_->open(0)};
    tickets.clear();
    for (const auto& backend : backends) {
      for (const Command& command : commands) kernels::issue(*backend, command);
      backend->make_graph(commands);
    }
    backends[0]->launch(kernel, scratch);
    ASSERT_EQ(tickets.size(), 9U);
    EXPECT_EQ(tickets[8], tickets[1]);
    std::sort(tickets.begin(), tickets.end() - 1);
    for (int i = 1; i < 8; ++i) EXPECT_GE(tickets[i] - tickets[i - 1], cuda::kTickets);
  }
}

TEST_F(MockCards, AProductTakesTheAlgorithmThatItsScratchAllows) {
  const auto backend = platform_->open(0);
  const std::string product = "c00[3x5/4] = 1 b00[7x3/9]' a00[7x5/8] + 1 c00[3x5/4] in ";
  EXPECT_THAT(launch(*backend, kProduct, &ScratchNeed::wanted), ElementsAre(product + "4194304"));
  EXPECT_THAT(launch(*backend, kProduct, &ScratchNeed::least), ElementsAre(product + "0"));
}

TEST_F(MockCards, AConvolutionsWorkspaceFollowsItsCopies) {
  if (!cuda::cudnn_plans()) GTEST_SKIP() << cuda::kCudnnNeedsDriver;
  EXPECT_THAT(launch(*platform_->open(0), sliced_convolution(1), &ScratchNeed::wanted),
              ElementsAre("map", "x=f0000000 w=b00 y=c00 workspace=f0000800", "map"));
}

TEST_F(MockCards, APackedConvolutionRunsInPlace) {
  if (!cuda::cudnn_plans()) GTEST_SKIP() << cuda::kCudnnNeedsDriver;
  const ConvAxis axis = cuda::conv_axis(640, 3, 2, 1);
  const auto backend = platform_->open(0);
  const ConvForward kernel{{16, 8, 16, 1, axis, axis}, {at(0xA00), 8}, at(0xB00), nullptr, {at(0xC00), 16}};
  EXPECT_THAT(launch(*backend, kernel, &ScratchNeed::least), ElementsAre(testing::StartsWith("x=a00 w=b00 y=c00")));
}

TEST_F(MockCards, AGradientThatAccumulatesIsTimedOnAStandIn) {
  if (!cuda::cudnn_plans()) GTEST_SKIP() << cuda::kCudnnNeedsDriver;
  const test::ScratchFolder caches;
  setenv("XDG_CACHE_HOME", caches.path().c_str(), 1);
  const ConvAxis axis = cuda::conv_axis(20, 3, 1, 1);
  const ConvDataGradient kernel{{4, 64, 64, 1, axis, axis}, {at(0xC00), 64}, at(0xB00), {at(0xA00), 64}, true};
  const auto backend = platform_->open(0);
  const TrainingScope training;
  const RunLength length(kStepsThatRepayTuning);
  std::vector<std::string> trials = launch(*backend, kernel, &ScratchNeed::for_tuning);
  const std::string result = "x=a00 w=b00 y=c00 workspace=f0000000";
  EXPECT_EQ(trials.back(), result);
  trials.pop_back();
  EXPECT_GE(trials.size(), 48U);
  EXPECT_THAT(trials, testing::Each("x=f0000000 w=b00 y=c00 workspace=f0032000"));
  EXPECT_THAT(launch(*backend, kernel, &ScratchNeed::wanted), ElementsAre(testing::StartsWith("x=a00")));
}

TEST_F(MockCards, ADepthwiseConvolutionNeedsNoLibrary) {
  const ConvAxis axis = cuda::conv_axis(38, 3, 1, 1);
  const ConvShape shape{2, 96, 96, 96, axis, axis};
  const auto backend = platform_->open(0);
  const ConvForward forward{shape, {at(0xA00), 104}, at(0xB00), nullptr, {at(0xC00), 96}};
  EXPECT_EQ(backend->library(forward), "Berth CUDA");
  EXPECT_THAT(launch(*backend, forward, &ScratchNeed::least), ElementsAre("map"));
  EXPECT_THAT(launch(*backend, ConvWeightGradient{shape, forward.x, forward.y}, &ScratchNeed::least),
              ElementsAre("partial_sums", "total_sums"));
}

TEST_F(MockCards, AFusedConvolutionFillsTheCardInOneLaunch) {
  const ConvAxis axis{40, 40, 3, 1, 1};
  const ConvShape shape{16, 64, 64, 1, axis, axis};
  const Buffer weights{nullptr, DType::kBFloat16};
  const auto backend = platform_->open(0);
  const ConvFusion fusion = backend->conv_fusion(shape, DType::kBFloat16);
  EXPECT_TRUE(fusion.forward && fusion.check.bytes > 0);
  EXPECT_EQ(fusion.weight_parts, 54);
  tickets.clear();
  EXPECT_THAT(launch(*backend, FusedConvForward{shape, {}, weights}, &ScratchNeed::least),
              ElementsAre("forward on 80 by 1 blocks"));
  EXPECT_THAT(launch(*backend, FusedConvBackward{shape, {}, weights}, &ScratchNeed::least),
              ElementsAre("backward on 54 by 2 blocks"));
  EXPECT_THAT(tickets, testing::Each(testing::NotNull()));

  // Float32, a Turing card and code that was compiled for one have no fused kernels.
  EXPECT_FALSE(backend->conv_fusion(shape, DType::kFloat32).forward);
  EXPECT_FALSE(platform_->open(1)->fuses(DType::kFloat16));
  fake::server().newest_code = 75;
  EXPECT_FALSE(platform_->open(0)->fuses(DType::kFloat16));
}

TEST_F(MockCards, AnOlderCardRefusesBfloat16Convolutions) {
  EXPECT_THAT([&] { platform_->open(1)->scratch_need(sliced_convolution(1, DType::kBFloat16)); },
              ThrowsMessage<DeviceError>(HasSubstr("Use float16")));
}

TEST_F(MockCards, WorkAsideForksAndJoinsWithoutTheHostWaiting) {
  const auto backend = platform_->open(0);
  int values[] = {1, 0};
  calls.clear();
  backend->upload_on_side_stream(&values[1], &values[0], sizeof(int));
  backend->launch_on_side_stream(Upsample{{900, 4100}}, {});
  backend->join();
  EXPECT_THAT(calls, ElementsAre("upload", "map"));
  const auto [side, own] = fake::client().waits.at(0);
  EXPECT_NE(side, own);
  EXPECT_THAT(fake::client().waits, ElementsAre(std::pair(side, own), std::pair(side, own), std::pair(own, side)));
}

TEST_F(MockCards, AGraphBranchesWhereWorkRunsAside) {
  const auto backend = platform_->open(0);
  const Upsample upsample{{900, 4100}};
  const NormFromRunning norm{{70}};
  const Kernel kernels[] = {upsample, kProduct, norm};
  const Command commands[] = {{&kernels[0]}, {.kernel = &kernels[1], .aside = true}, {&kernels[2]}, {}, {&kernels[0]}};
  calls.clear();
  auto graph = backend->make_graph(commands);
  graph->launch();
  // The first graph waits for the check of dependent launch.
  EXPECT_THAT(std::exchange(calls, {}), ElementsAre("wait"));
  const auto node = [](const char* call, const std::set<size_t>& after) {
    return testing::FieldsAre(HasSubstr(call), testing::IsSupersetOf(after));
  };
  const std::vector<CUgraph_st::Node>& nodes = fake::client().launched->nodes;
  EXPECT_THAT(nodes, ElementsAre(node("map", {}), node("c00", {0}), node("indexed", {0}), node("map", {1, 2})));
  EXPECT_THAT(nodes.at(2).after, ElementsAre(0));
  graph.reset();
  EXPECT_THAT(calls, ElementsAre("wait"));
  EXPECT_EQ(fake::client().graphs, 0);
}

TEST_F(MockCards, AGraphBranchesWhereKernelsShareNoMemory) {
  const auto apply = [](uintptr_t from, uintptr_t to) {
    return NormApply{{4, 16}, {at(from), 16}, {}, {}, {}, {at(to), 16}};
  };
  const NormApply applies[] = {apply(0x100, 0x200), apply(0x200, 0x300), apply(0x200, 0x400), apply(0x400, 0x300)};
  const Kernel kernels[] = {applies[0], applies[1], applies[2], applies[3]};
  const Command commands[] = {{&kernels[0]}, {&kernels[1]}, {&kernels[2]}, {&kernels[3]}};
  const auto edges = [&] {
    const auto backend = platform_->open(0);
    const auto graph = backend->make_graph(commands);
    graph->launch();
    std::vector<std::set<size_t>> all;
    for (const CUgraph_st::Node& node : fake::client().launched->nodes) all.push_back(node.after);
    return all;
  };
  EXPECT_EQ(edges(), (std::vector<std::set<size_t>>{{}, {0}, {0}, {1, 2}}));
  setenv("BERTH_GPU_DISABLE", "fusion,branches", 1);
  EXPECT_EQ(edges(), (std::vector<std::set<size_t>>{{}, {0}, {1}, {2}}));
  EXPECT_FALSE(platform_->open(0)->fuses(DType::kBFloat16));
  setenv("BERTH_GPU_DISABLE", "branch", 1);
  EXPECT_THAT(edges, ThrowsMessage<InvalidArgument>(HasSubstr("BERTH_GPU_DISABLE names 'branch'")));
}

TEST_F(MockCards, ACaptureThatFailsIsEnded) {
  const auto backend = platform_->open(1);
  const Upsample upsample{{900, 4100}};
  const Kernel kernel = upsample;
  const Command commands[] = {{.kernel = &kernel, .aside = true}, {}};
  t4_.launch_failure = cudaErrorStreamCaptureUnsupported;
  EXPECT_THROW(backend->make_graph(commands), DeviceError);
  t4_.launch_failure = cudaSuccess;
  EXPECT_NE(backend->make_graph(commands), nullptr);
  EXPECT_EQ(fake::client().captures + fake::client().graphs, 0);
}

// Every mock call checks that its own card's context is current.
TEST_F(MockCards, AnyThreadUsesAnyCardAndKeepsItsOwnContext) {
  if (!cuda::cudnn_plans()) GTEST_SKIP() << cuda::kCudnnNeedsDriver;
  const std::unique_ptr<Backend> backends[] = {platform_->open(0), platform_->open(1)};
  const auto work = [&](CUcontext own) {
    if (own != nullptr) fake::context_stack().push_back(own);
    for (int i = 0; i < 20; ++i) {
      EXPECT_EQ(launch(*backends[i % 2], kProduct, &ScratchNeed::wanted).size(), 1U);
      EXPECT_EQ(launch(*backends[i % 2], sliced_convolution(1 + i / 4), &ScratchNeed::wanted).size(), 3U);
      backends[i % 2]->synchronize();
      EXPECT_EQ(current(), own);
    }
  };
  const std::jthread threads[] = {std::jthread(work, nullptr), std::jthread(work, &contexts_[0]),
                                  std::jthread(work, &contexts_[1])};
}

}  // namespace

#include "kernels/cuda/cudnn/conv_plans.h"

#include <fmt/core.h>

#include <algorithm>

#include "berth/host/error.h"
#include "kernels/cuda/kernels/lanes.h"

namespace berth::kernels::cuda {
namespace {

constexpr int64_t kX = 'x';
constexpr int64_t kW = 'w';
constexpr int64_t kY = 'y';

struct OperationNames {
  const char* text;
  cudnnBackendDescriptorType_t type;
  cudnnBackendAttributeName_t alpha, beta, convolution, x, w, y;
};

// Indexed by Direction.
constexpr OperationNames kOperations[] = {
    {"forward pass", CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
    {"data gradient", CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
    {"weight gradient", CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY}};

// cuDNN takes the dimensions in NCHW order, and learns from the strides that channels are innermost.
DnnDescriptor tensor(int64_t id, DType dtype, int64_t count, int64_t channels, int64_t height, int64_t width) {
  DnnDescriptor made(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  made.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, dnn_type(dtype))
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, int64_t{kVectorBytes})
      .set<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS, {count, channels, height, width})
      .set<int64_t>(CUDNN_ATTR_TENSOR_STRIDES, {height * width * channels, 1, width * channels, channels})
      .finalize();
  return made;
}

// The last of the result is the graph. The number of groups follows from the channels of x and w.
std::vector<DnnDescriptor> build_graph(const PackedConv& conv, const NameCard& name_card) {
  const ConvShape& shape = conv.shape;
  DnnDescriptor x = tensor(kX, conv.dtype, shape.batch, shape.in_channels, shape.y.in, shape.x.in);
  DnnDescriptor y = tensor(kY, conv.dtype, shape.batch, shape.out_channels, shape.y.out, shape.x.out);
  DnnDescriptor w =
      tensor(kW, conv.dtype, shape.out_channels, shape.in_channels / shape.groups, shape.y.kernel, shape.x.kernel);

  DnnDescriptor window(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  window.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, int64_t{2})
      .set<int64_t>(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, {shape.y.padding, shape.x.padding})
      .set<int64_t>(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, {shape.y.padding, shape.x.padding})
      .set<int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {shape.y.stride, shape.x.stride})
      .set<int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS, {shape.y.dilation, shape.x.dilation})
      .finalize();

  const OperationNames& names = kOperations[static_cast<size_t>(conv.direction)];
  DnnDescriptor operation(names.type);
  operation.set(names.x, x).set(names.w, w).set(names.y, y).set(names.convolution, window);
  operation.set(names.alpha, 1.0F).set(names.beta, conv.accumulate ? 1.0F : 0.0F);
  check(operation.try_finalize(), "describe " + describe(conv));

  DnnDescriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  name_card(graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation), CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  check(graph.try_finalize(), "describe " + describe(conv));

  std::vector<DnnDescriptor> parts;
  for (DnnDescriptor* part : {&x, &w, &y, &window, &operation, &graph}) parts.push_back(std::move(*part));
  return parts;
}

struct EngineTraits {
  bool exact = true;
  bool deterministic = true;
  bool tensor_cores = false;
  bool compiled_at_run_time = false;
};

EngineTraits traits_of(const DnnDescriptor& configuration, const PackedConv& conv) {
  const DnnDescriptor engine = configuration.read_one(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  // A later cuDNN has more kinds of note than this header.
  constexpr size_t kMaxNotes = 64;
  EngineTraits traits;
  for (const auto note : engine.read<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, kMaxNotes)) {
    if (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE) traits.tensor_cores = true;
    if (note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) traits.deterministic = false;
    if (note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS || note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
        note == CUDNN_NUMERICAL_NOTE_FFT || note == CUDNN_NUMERICAL_NOTE_WINOGRAD) {
      traits.exact = false;
    }
  }
  // Tensor cores take float32 as TF32.
  if (traits.tensor_cores && conv.dtype == DType::kFloat32 && !conv.tf32) traits.exact = false;
  for (const auto note : engine.read<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, kMaxNotes)) {
    if (note == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) traits.compiled_at_run_time = true;
  }
  return traits;
}

// Some engines split a weight gradient's sum, and with no room for float32 parts add them in the 16-bit output. No
// numerical note says so.
bool adds_parts_in_16_bits(const DnnDescriptor& configuration, const PackedConv& conv, size_t workspace) {
  const ConvShape& shape = conv.shape;
  const size_t weights =
      size_t{1} * shape.out_channels * shape.y.kernel * shape.x.kernel * shape.in_channels / shape.groups;
  if (conv.direction != Direction::kWeightGradient || conv.dtype == DType::kFloat32) return false;
  if (workspace >= weights * sizeof(float)) return false;
  const auto knobs = configuration.read_all(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
                                            CUDNN_KNOB_TYPE_COUNTS);
  return std::any_of(knobs.begin(), knobs.end(), [](const DnnDescriptor& knob) {
    const auto type = knob.read<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, 1).at(0);
    return (type == CUDNN_KNOB_TYPE_SPLIT_K || type == CUDNN_KNOB_TYPE_SPLIT_K_SLC) &&
           knob.read<int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, 1).at(0) > 1;
  });
}

struct Heuristic {
  cudnnBackendHeurMode_t mode;
  size_t max_contenders;
};

// The fallbacks are seldom fast, so they contend only where little else does.
constexpr Heuristic kHeuristics[] = {{CUDNN_HEUR_MODE_A, 24}, {CUDNN_HEUR_MODE_FALLBACK, 8}};

}  // namespace

NameCard card_of(cudnnHandle_t handle) {
  return [handle](DnnDescriptor& descriptor, cudnnBackendDescriptorType_t type) {
    if (type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
      descriptor.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle);
    } else if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
      descriptor.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle);
    }
  };
}

std::vector<DnnDescriptor> ranked_engines(const DnnDescriptor& graph, cudnnBackendHeurMode_t mode,
                                          const NameCard& name_card) {
  DnnDescriptor ranking(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  ranking.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph).set(CUDNN_ATTR_ENGINEHEUR_MODE, mode);
  name_card(ranking, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  check(ranking.try_finalize(), "rank its engines");
  return ranking.read_all(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
}

std::optional<size_t> expected_workspace(const DnnDescriptor& configuration) {
  int64_t bytes = 0;
  int64_t count = 0;
  const cudnnStatus_t status = cudnnBackendGetAttribute(configuration.get(), CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE,
                                                        CUDNN_TYPE_INT64, 1, &count, &bytes);
  return status == CUDNN_STATUS_SUCCESS ? std::optional<size_t>(bytes) : std::nullopt;
}

size_t workspace_of(const DnnDescriptor& plan) {
  return plan.read<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 1).at(0);
}

ConvPlans::ConvPlans(const PackedConv& conv, bool deterministic, NameCard name_card)
    : conv_(conv),
      name_card_(std::move(name_card)),
      parts_(build_graph(conv, name_card_)),
      choices_(conv, deterministic) {
  std::string refusal =
      fmt::format("it ranks none that {}adds in float32", deterministic ? "is deterministic and " : "");
  for (const auto& [mode, max_contenders] : kHeuristics) {
    if (choices_.is_complete(max_contenders)) break;
    std::vector<DnnDescriptor> configurations;
    try {
      configurations = ranked(mode);
    } catch (const DeviceError& error) {
      refusal = error.what();
    }
    for (size_t rank = 0; rank < configurations.size() && !choices_.is_complete(max_contenders); ++rank) {
      const EngineTraits traits = traits_of(configurations[rank], conv);
      if (!traits.exact || (deterministic && !traits.deterministic)) continue;
      // Compiling takes about a second.
      if (traits.compiled_at_run_time && is_tiny(conv)) continue;
      Engine engine{mode, rank, std::move(configurations[rank]), traits.tensor_cores};
      const std::optional<size_t> expected = expected_workspace(*engine.configuration);
      size_t workspace = 0;
      try {
        if (!expected) build(engine);
        workspace = expected ? *expected : workspace_of(*engine.plan);
        if (adds_parts_in_16_bits(*engine.configuration, conv, workspace)) continue;
      } catch (const DeviceError& error) {
        refusal = error.what();
        continue;
      }
      if (choices_.offer({workspace, traits.compiled_at_run_time}, max_contenders))
        engines_.push_back(std::move(engine));
    }
  }
  if (engines_.empty()) {
    throw DeviceError(fmt::format("cuDNN has no engine on this GPU for {}: {}", describe(conv), refusal));
  }
}

const DnnDescriptor& ConvPlans::plan(size_t candidate) {
  Engine& engine = engines_[candidate];
  if (engine.plan) return *engine.plan;
  if (!engine.configuration) {
    std::vector<DnnDescriptor> again = ranked(engine.mode);
    for (Engine& each : engines_) {
      if (each.mode == engine.mode && !each.configuration) each.configuration = std::move(again.at(each.rank));
    }
  }
  build(engine);
  if (workspace_of(*engine.plan) > choices_.candidates()[candidate].workspace) {
    engine.plan.reset();
    throw DeviceError("cuDNN wants more workspace than it announced for " + describe(conv_));
  }
  return *engine.plan;
}

void ConvPlans::forget_unbuilt() {
  for (Engine& engine : engines_) {
    if (!engine.plan) engine.configuration.reset();
  }
}

std::vector<DnnDescriptor> ConvPlans::ranked(cudnnBackendHeurMode_t mode) const {
  return ranked_engines(parts_.back(), mode, name_card_);
}

void ConvPlans::build(Engine& engine) const {
  DnnDescriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  name_card_(plan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, *engine.configuration);
  check(plan.try_finalize(), "plan " + describe(conv_));
  engine.plan = std::move(plan);
}

DnnDescriptor bind_operands(const PackedConv& conv, void* workspace) {
  DnnDescriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set<int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, {kX, kW, kY})
      .set<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, {conv.x, conv.w, conv.y})
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace)
      .finalize();
  return pack;
}

std::string describe(const PackedConv& conv) {
  const ConvShape& shape = conv.shape;
  return fmt::format(
      "the {} {} of a {}x{} convolution from [{}, {}, {}, {}] to [{}, {}, {}, {}] (stride {}x{}, padding {}x{}, "
      "dilation {}x{}, groups {})",
      to_string(conv.dtype), kOperations[static_cast<size_t>(conv.direction)].text, shape.y.kernel, shape.x.kernel,
      shape.batch, shape.y.in, shape.x.in, shape.in_channels, shape.batch, shape.y.out, shape.x.out, shape.out_channels,
      shape.y.stride, shape.x.stride, shape.y.padding, shape.x.padding, shape.y.dilation, shape.x.dilation,
      shape.groups);
}

}  // namespace berth::kernels::cuda

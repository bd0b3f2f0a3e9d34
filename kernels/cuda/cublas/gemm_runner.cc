#include "kernels/cuda/cublas/gemm_runner.h"

#include <fmt/core.h>

#include "berth/host/error.h"
#include "kernels/cuda/scratch.h"

namespace berth::kernels::cuda {
namespace {

std::string failure(cublasStatus_t status, std::string_view action) {
  return fmt::format("cuBLASLt cannot {}: {} ({})", action, cublasLtGetStatusString(status),
                     cublasLtGetStatusName(status));
}

void check(cublasStatus_t status, std::string_view action) {
  if (status != CUBLAS_STATUS_SUCCESS) throw DeviceError(failure(status, action));
}

template <class Opaque, class Create, class... Arguments>
LtPointer<Opaque> create(Create make, cublasStatus_t (*destroy)(Opaque*), Arguments... arguments) {
  Opaque* made = nullptr;
  check(make(&made, arguments...), "create a handle or descriptor");
  return {made, destroy};
}

LtPointer<cublasLtMatrixLayoutOpaque_t> layout(const GemmOperand& operand, int64_t batch) {
  const DType dtype = operand.buffer.dtype;
  const cudaDataType type = dtype == DType::kFloat32 ? CUDA_R_32F : dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
  auto made = create(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, type, operand.rows, operand.cols,
                     operand.leading);
  const auto set = [&made](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check(cublasLtMatrixLayoutSetAttribute(made.get(), attribute, &value, sizeof value), "describe a batch");
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t{operand.batch_step});
  return made;
}

// T must be the attribute's own type.
template <class T>
void prefer(const GemmDescriptors& descriptors, cublasLtMatmulPreferenceAttributes_t attribute, T value) {
  check(cublasLtMatmulPreferenceSetAttribute(descriptors.preference.get(), attribute, &value, sizeof value),
        "set a preference");
}

std::string describe(const Gemm& gemm) {
  return fmt::format("a {} product of [{}, {}] and [{}, {}]", to_string(gemm.a.buffer.dtype), gemm.c.cols,
                     gemm.a.transposed ? gemm.a.rows : gemm.a.cols, gemm.b.transposed ? gemm.b.cols : gemm.b.rows,
                     gemm.c.rows);
}

// How the parts of a split sum may be added. All schemes but the first add in the output's dtype. The last is the only
// one without a step of its own for that, and is not relied on to keep the parts in order.
uint32_t reduction_schemes(const Gemm& gemm, bool deterministic) {
  uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  if (gemm.c.buffer.dtype != DType::kFloat32) return schemes;
  schemes |= CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
  return deterministic ? schemes : schemes | CUBLASLT_REDUCTION_SCHEME_INPLACE;
}

// T must be the attribute's own type.
template <class T>
void set(const GemmDescriptors& descriptors, cublasLtMatmulDescAttributes_t attribute, T value) {
  check(cublasLtMatmulDescSetAttribute(descriptors.operation.get(), attribute, &value, sizeof value),
        "describe a product");
}

// cuBLASLt's GELU is the approximation with tanh. Its epilogues are sets of bits.
uint32_t epilogue_of(const Gemm& gemm) {
  uint32_t bits = gemm.has_bias ? CUBLASLT_EPILOGUE_BIAS : 0;
  if (gemm.epilogue == Epilogue::kRelu) bits |= CUBLASLT_EPILOGUE_RELU;
  if (gemm.epilogue == Epilogue::kTanhGelu)
    bits |= gemm.keeps_input ? CUBLASLT_EPILOGUE_GELU_AUX : CUBLASLT_EPILOGUE_GELU;
  return bits != 0 ? bits : uint32_t{CUBLASLT_EPILOGUE_DEFAULT};
}

void set_epilogue_addresses(const GemmDescriptors& descriptors, const Gemm& gemm, const void* bias, void* input) {
  if (gemm.has_bias) set(descriptors, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  if (gemm.keeps_input) set(descriptors, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, input);
}

}  // namespace

// CUBLAS_COMPUTE_32F keeps float32 operands out of TF32.
GemmDescriptors::GemmDescriptors(const Gemm& gemm, bool deterministic)
    : operation(create(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy,
                       gemm.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F)),
      a(layout(gemm.a, gemm.batch)),
      b(layout(gemm.b, gemm.batch)),
      c(layout(gemm.c, gemm.batch)),
      preference(create(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy)) {
  set<int32_t>(*this, CUBLASLT_MATMUL_DESC_TRANSA, gemm.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<int32_t>(*this, CUBLASLT_MATMUL_DESC_TRANSB, gemm.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<uint32_t>(*this, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(gemm));
  if (gemm.keeps_input) set<int64_t>(*this, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, gemm.c.leading);
  // The heuristics look only at the alignment of these. Each run sets its own.
  void* const aligned = reinterpret_cast<void*>(uintptr_t{kVectorBytes});  // NOLINT(performance-no-int-to-ptr)
  set_epilogue_addresses(*this, gemm, aligned, aligned);
  prefer<uint32_t>(*this, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, gemm.a.alignment());
  prefer<uint32_t>(*this, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm.b.alignment());
  prefer<uint32_t>(*this, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, gemm.c.alignment());
  prefer<uint32_t>(*this, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, gemm.c.alignment());
  prefer<uint32_t>(*this, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction_schemes(gemm, deterministic));
}

GemmRunner::GemmRunner(Tuner& tuner) : tuner_(tuner), handle_(create(cublasLtCreate, cublasLtDestroy)) {}

std::shared_ptr<GemmRunner::Plans> GemmRunner::plans(const Gemm& gemm) {
  return cache_.find(plan_key(gemm), [&](bool deterministic) { return make_plans(gemm, deterministic); });
}

GemmRunner::Plans GemmRunner::make_plans(const Gemm& gemm, bool deterministic) const {
  constexpr int kMaxContenders = 16;
  Plans made{GemmDescriptors(gemm, deterministic), PlanChoices(gemm, deterministic)};
  const GemmDescriptors& described = made.descriptors;
  for (const uint64_t limit : {uint64_t{workspace_cap(gemm)}, uint64_t{1} << 20, uint64_t{0}}) {
    if (made.choices.least_workspace() <= limit) continue;
    prefer<uint64_t>(described, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, limit);
    cublasLtMatmulHeuristicResult_t ranked[kMaxContenders] = {};
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_.get(), described.operation.get(), described.a.get(), described.b.get(), described.c.get(),
        described.c.get(), described.preference.get(), made.algorithms.empty() ? kMaxContenders : 1, ranked, &count);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) continue;
    check(status, "plan " + describe(gemm));
    for (const auto& result : std::span(ranked, count)) {
      if (result.state == CUBLAS_STATUS_SUCCESS && made.choices.offer({result.workspaceSize}, kMaxContenders)) {
        made.algorithms.push_back(result.algo);
      }
    }
  }
  if (made.algorithms.empty()) throw DeviceError("cuBLASLt has no kernel on this GPU for " + describe(gemm));
  return made;
}

ScratchNeed GemmRunner::workspace_need(const Gemm& gemm) {
  return tuner_.need(plans(gemm)->choices, dummy_output_bytes(gemm));
}

std::shared_ptr<const void> GemmRunner::run(const Gemm& gemm, std::span<std::byte> workspace, cudaStream_t stream) {
  std::shared_ptr<Plans> found = plans(gemm);
  const auto issue = [&](size_t candidate, std::byte* memory, std::byte* dummy_output) {
    const GemmDescriptors& described = found->descriptors;
    const float alpha = 1;
    const float beta = gemm.accumulate ? 1 : 0;
    set_epilogue_addresses(described, gemm, gemm.bias, gemm.before_epilogue);
    GemmOperand c = gemm.c;
    if (dummy_output != nullptr) c.buffer.data = dummy_output;
    for (int64_t call = 0; call < gemm.calls; ++call) {
      const cublasStatus_t status = cublasLtMatmul(
          handle_.get(), described.operation.get(), &alpha, gemm.a.data(call), described.a.get(), gemm.b.data(call),
          described.b.get(), &beta, c.data(call), described.c.get(), c.data(call), described.c.get(),
          &found->algorithms[candidate], memory, found->choices.candidates()[candidate].workspace, stream);
      if (status == CUBLAS_STATUS_NOT_SUPPORTED && call == 0)
        throw Unsupported(failure(status, "run " + describe(gemm)));
      if (status != CUBLAS_STATUS_SUCCESS) check(status, "run " + describe(gemm));
    }
  };
  tuner_.run({found->choices, [](size_t /*nothing_to_build*/) {}, issue, dummy_output_bytes(gemm)}, workspace, stream);
  return found;
}

}  // namespace berth::kernels::cuda

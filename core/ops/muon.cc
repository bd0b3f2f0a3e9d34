#include "core/ops/muon.h"

#include <tuple>

#include "berth/core/ops/creation.h"
#include "core/ops/building_blocks.h"
#include "host/divide_up.h"

namespace berth {
namespace {

constexpr int kIterations = 5;
// Padded sides are multiples of this, which suits every back end's products.
constexpr int64_t kSideStep = 16;
// A matrix joins a wider one's batch if the padding adds fewer multiplications than this to a product, which is about
// what launching another product costs.
constexpr int64_t kCheapPadding = 1 << 21;

int64_t padded(int64_t side) { return divide_up(side, kSideStep) * kSideStep; }
int64_t short_side(const MuonPlan::Weight& weight) { return padded(std::min(weight.rows, weight.cols)); }
int64_t long_side(const MuonPlan::Weight& weight) { return padded(std::max(weight.rows, weight.cols)); }

Tensor matrices_at(const Tensor& flat, int64_t first, const Shape& shape) {
  return view(flat, shape, packed_strides(shape), first);
}

}  // namespace

MuonPlan::MuonPlan(std::vector<Weight> weights, int64_t parameters) {
  std::ranges::stable_sort(weights, std::greater(),
                           [](const Weight& each) { return std::pair(short_side(each), long_side(each)); });
  std::vector<kernels::MuonMatrix> matrices(parameters);
  int64_t end = 0;
  for (const Weight& weight : weights) {
    const int64_t rows = short_side(weight);
    if (batches_.empty() || batches_.back().rows != rows ||
        rows * rows * (batches_.back().cols - long_side(weight)) > kCheapPadding) {
      batches_.push_back({end, 0, rows, long_side(weight)});
    }
    Batch& batch = batches_.back();
    const auto pitch = static_cast<int32_t>(batch.cols);
    const bool is_tall = weight.rows > weight.cols;
    matrices[weight.number] = {weight.first_row * kFlatRow,
                               end,
                               static_cast<int32_t>(weight.rows),
                               static_cast<int32_t>(weight.cols),
                               is_tall ? 1 : pitch,
                               is_tall ? pitch : 1,
                               weight.scale};
    ++batch.count;
    end += batch.rows * batch.cols;
  }
  matrices_ = from_bytes(std::as_bytes(std::span(matrices)), {parameters, sizeof(kernels::MuonMatrix)}, DType::kUInt8);
}

MuonPlan::Workspace MuonPlan::allocate(const Op& op, const FlatParameters& parameters) const {
  int64_t elements = 0;
  int64_t gram_elements = 0;
  int64_t count = 0;
  for (const Batch& batch : batches_) {
    elements += batch.count * batch.rows * batch.cols;
    gram_elements = std::max(gram_elements, batch.count * batch.rows * batch.rows);
    count = std::max(count, batch.count);
  }
  // Float16 lacks the range, as the first product is of directions that are not yet normalised.
  const DType dtype = op.device().fast_dtype() == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat32;
  return {{op.output({elements}, dtype), op.output({elements}, dtype)},
          op.output({gram_elements}, dtype),
          op.output({gram_elements}, dtype),
          op.output({count}, DType::kFloat32),
          op.output({parameters.group_ends[0], kFlatRow}, DType::kFloat32)};
}

void MuonPlan::iterate(const Batch& batch, const Workspace& memory) {
  const Device& device = memory.grams.device();
  const Tensor grams = matrices_at(memory.grams, 0, {batch.count, batch.rows, batch.rows});
  const Tensor factors = matrices_at(memory.squares, 0, grams.shape());
  const auto iterate = [&](int i) {
    return matrices_at(memory.iterates[i % 2], batch.first, {batch.count, batch.rows, batch.cols});
  };
  for (int i = 0; i < kIterations; ++i) {
    const Tensor x = iterate(i);
    multiply(grams, x, transposed(x));
    multiply(factors, grams, grams);
    float* inverse_norms = i == 0 ? data(memory.inverse_norms) : nullptr;
    if (i == 0) runtime::launch(device, kernels::InverseNorms{{batch.count}, buffer(grams), batch.rows, inverse_norms});
    runtime::launch(
        device, kernels::IterationFactors{{rows(grams), batch.rows}, buffer(grams), buffer(factors), inverse_norms});
    multiply(iterate(i + 1), factors, x);
  }
}

void MuonPlan::orthogonalize(const Workspace& memory, const FlatParameters& parameters, const kernels::StepPlan* plan,
                             const kernels::ParameterPlan* plans) const {
  const Device& device = matrices_.device();
  kernels::MuonRows flat{{parameters.group_ends[0]},
                         plan,
                         plans,
                         data<int32_t>(parameters.owners),
                         matrices(),
                         data(parameters.gradients),
                         data(parameters.second_moments),
                         buffer(memory.iterates[0])};
  clear(memory.iterates[0]);
  runtime::launch(device, kernels::PackDirections{flat});
  for (const Batch& batch : batches_) iterate(batch, memory);
  flat.packed = buffer(memory.iterates[kIterations % 2]);
  runtime::launch(device, kernels::UnpackDirections{flat, data(memory.directions)});
}

}  // namespace berth

#include "kernels/cuda/attention/graph.h"

#include <array>
#include <cmath>

#include "kernels/cuda/kernels/lanes.h"

namespace berth::kernels::cuda {
namespace {

// The ids of the tensors whose addresses change from call to call.
enum Id : int64_t {
  kQ = 1,
  kK,
  kV,
  kY,
  kLogSums,
  kDy,
  kDq,
  kDk,
  kDv,
  kProducts,
  kDqSums,
  kSeed,
  kOffset,
  kScale,
  kIds
};

using Sizes = std::array<int64_t, 4>;

Sizes packed(const Sizes& sizes) { return {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1}; }
Sizes swapped(const Sizes& sizes) { return {sizes[0], sizes[1], sizes[3], sizes[2]}; }

// A tensor of the graph.
struct Value {
  const DnnDescriptor* descriptor = nullptr;
  Sizes sizes{};
  Sizes strides{};
};

}  // namespace

class AttentionGraph::Builder {
 public:
  Builder(AttentionGraph& graph, const AttentionCall& call)
      : graph_(graph),
        call_(call),
        in_(call.operands.forward),
        shape_(in_.shape),
        narrow_(dnn_type(in_.q.buffer.dtype)),
        scores_{shape_.samples, shape_.heads, shape_.queries, shape_.keys},
        per_query_{shape_.samples, shape_.heads, shape_.queries, 1},
        q_(queries(kQ, in_.q, shape_.depth)),
        k_(transposed_keys(kK, in_.k, shape_.depth)),
        scale_(scalar(kScale, CUDNN_DATA_FLOAT)) {
    graph_.operands_.push_back(kScale);
    call.is_backward ? backward() : forward();
  }

  const std::vector<cudnnBackendDescriptor_t>& operations() const { return operations_; }

 private:
  void forward() {
    const Value scores = masked(apply(CUDNN_POINTWISE_MUL, product(q_, k_, temporary(scores_)), scale_));
    const Value largest = reduce(CUDNN_REDUCE_TENSOR_MAX, scores, temporary(per_query_));
    const Value powers = apply(CUDNN_POINTWISE_EXP, apply(CUDNN_POINTWISE_SUB, scores, largest));
    const Value total = reduce(CUDNN_REDUCE_TENSOR_ADD, powers, temporary(per_query_));
    // Without these two, cuDNN takes the graph for an older kind of attention, even if nothing needs their result.
    const Value log_sums = in_.log_sums != nullptr ? floats(kLogSums, per_query_) : temporary(per_query_);
    apply(CUDNN_POINTWISE_ADD, largest, apply(CUDNN_POINTWISE_LOG, total), log_sums);
    const Value weights = temporary(scores_, narrow_);
    if (in_.dropout > 0) {
      const Value shares = apply(CUDNN_POINTWISE_DIV, powers, total);
      apply(CUDNN_POINTWISE_MUL, apply(CUDNN_POINTWISE_MUL, shares, draw()), constant(1 / (1 - in_.dropout)), weights);
    } else {
      apply(CUDNN_POINTWISE_DIV, powers, total, weights);
    }
    product(weights, keys(kV, in_.v, shape_.value_depth), queries(kY, in_.y, shape_.value_depth));
  }

  void backward() {
    const AttentionBackward& operands = call_.operands;
    const bool drops = in_.dropout > 0;
    const Value kept = drops ? draw() : Value();
    const Value gain = drops ? constant(1 / (1 - in_.dropout)) : Value();
    const Value dy = queries(kDy, operands.dy, shape_.value_depth);
    const Value terms = apply(CUDNN_POINTWISE_MUL, dy, queries(kY, in_.y, shape_.value_depth));
    const Value sums = reduce(CUDNN_REDUCE_TENSOR_ADD, terms, temporary(per_query_));
    const Value products = apply(CUDNN_POINTWISE_MUL, sums, constant(1 - in_.dropout), floats(kProducts, per_query_));

    const Value scores = apply(CUDNN_POINTWISE_MUL, product(q_, k_, temporary(scores_)), scale_);
    const Value shares =
        apply(CUDNN_POINTWISE_EXP, masked(apply(CUDNN_POINTWISE_SUB, scores, floats(kLogSums, per_query_))));
    const Value weights = drops ? apply(CUDNN_POINTWISE_MUL, apply(CUDNN_POINTWISE_MUL, shares, kept), gain) : shares;
    sum_over_queries(weights, dy, keys(kDv, operands.dv, shape_.value_depth));

    Value dscores = product(dy, transposed_keys(kV, in_.v, shape_.value_depth), temporary(scores_));
    if (drops) dscores = apply(CUDNN_POINTWISE_MUL, dscores, kept);
    dscores = apply(CUDNN_POINTWISE_MUL, apply(CUDNN_POINTWISE_SUB, dscores, products), shares);
    if (drops) dscores = apply(CUDNN_POINTWISE_MUL, dscores, gain);
    dscores = apply(CUDNN_POINTWISE_MUL, dscores, scale_);
    sum_over_queries(dscores, q_, keys(kDk, operands.dk, shape_.depth));

    // With a float32 tensor before dq, cuDNN adds to that atomically. Without one, it keeps dscores in its workspace
    // and multiplies them afterwards, in a fixed order.
    const Value k = transpose(k_);
    const Value dq = queries(kDq, operands.dq, shape_.depth);
    if (call_.is_deterministic) {
      product(dscores, k, dq);
    } else {
      apply(CUDNN_POINTWISE_IDENTITY, product(dscores, k, floats(kDqSums, dq.sizes)), {}, dq);
    }
  }

  // out = scores' * x, summed over the heads of each group.
  void sum_over_queries(const Value& scores, const Value& x, const Value& out) {
    const Value left = transpose(scores);
    if (shape_.group() == 1) {
      product(left, x, out);
    } else {
      const Value each = temporary({shape_.samples, shape_.heads, shape_.keys, out.sizes[3]}, narrow_);
      reduce(CUDNN_REDUCE_TENSOR_ADD, product(left, x, each), out);
    }
  }

  Value masked(const Value& scores) {
    if (!shape_.causal) return scores;
    const auto index = [&](int64_t axis) {
      return pointwise(CUDNN_POINTWISE_GEN_INDEX, CUDNN_DATA_FLOAT, {scores}, temporary(scores_, CUDNN_DATA_INT32),
                       axis);
    };
    const auto moved = [&](cudnnPointwiseMode_t mode, const Value& x, int64_t by) {
      return pointwise(mode, CUDNN_DATA_INT32, {x, constant(static_cast<int32_t>(by))},
                       temporary(scores_, CUDNN_DATA_INT32));
    };
    Value query = index(2);
    const Value key = index(3);
    // This is how cuDNN knows a mask that ends in the bottom right corner.
    if (shape_.offset != 0) {
      query = moved(CUDNN_POINTWISE_SUB, moved(CUDNN_POINTWISE_ADD, query, shape_.keys), shape_.queries);
    }
    const Value visible =
        pointwise(CUDNN_POINTWISE_CMP_GE, CUDNN_DATA_BOOLEAN, {query, key}, temporary(scores_, CUDNN_DATA_BOOLEAN));
    return pointwise(CUDNN_POINTWISE_BINARY_SELECT, CUDNN_DATA_FLOAT, {scores, constant(-INFINITY), visible},
                     temporary(scores_));
  }

  // Tensors.

  DnnDescriptor& part(cudnnBackendDescriptorType_t type) { return graph_.parts_.emplace_back(type); }

  DnnDescriptor& tensor(int64_t id, cudnnDataType_t type, size_t rank, const Sizes& sizes, const Sizes& strides) {
    return part(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, type)
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, int64_t{kVectorBytes})
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, rank, sizes.data())
        .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, rank, strides.data());
  }

  static Value finished(DnnDescriptor& descriptor, const Sizes& sizes, const Sizes& strides) {
    descriptor.finalize();
    return {&descriptor, sizes, strides};
  }

  Value operand(Id id, cudnnDataType_t type, const Sizes& sizes, const Sizes& strides) {
    graph_.operands_.push_back(id);
    return finished(tensor(id, type, 4, sizes, strides), sizes, strides);
  }
  Value floats(Id id, const Sizes& sizes) { return operand(id, CUDNN_DATA_FLOAT, sizes, packed(sizes)); }
  Value queries(Id id, const Heads& x, int64_t depth) {
    return operand(id, narrow_, {shape_.samples, shape_.heads, shape_.queries, depth},
                   {x.sample_step, x.head_step, x.token_step, 1});
  }
  Value keys(Id id, const Heads& x, int64_t depth) {
    return operand(id, narrow_, {shape_.samples, shape_.key_heads, shape_.keys, depth},
                   {x.sample_step, x.head_step, x.token_step, 1});
  }
  Value transposed_keys(Id id, const Heads& x, int64_t depth) {
    return operand(id, narrow_, {shape_.samples, shape_.key_heads, depth, shape_.keys},
                   {x.sample_step, x.head_step, 1, x.token_step});
  }

  Value temporary(const Sizes& sizes, cudnnDataType_t type, const Sizes& strides) {
    return finished(tensor(next_id_++, type, 4, sizes, strides).set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, true), sizes,
                    strides);
  }
  Value temporary(const Sizes& sizes, cudnnDataType_t type = CUDNN_DATA_FLOAT) {
    return temporary(sizes, type, packed(sizes));
  }

  // It is in the host's memory, and is read when the plan is launched.
  Value scalar(int64_t id, cudnnDataType_t type) {
    constexpr Sizes kOnes{1, 1, 1, 1};
    return finished(tensor(id, type, 4, kOnes, kOnes).set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, true), kOnes, kOnes);
  }
  template <class T>
  Value constant(T value) {
    graph_.constants_.push_back({next_id_, value});
    return scalar(next_id_++, std::is_same_v<T, float> ? CUDNN_DATA_FLOAT : CUDNN_DATA_INT32);
  }

  // Operations. Each gives its result.

  Value add(DnnDescriptor& operation, const Value& result) {
    operation.finalize();
    operations_.push_back(operation.get());
    return result;
  }

  Value pointwise(cudnnPointwiseMode_t mode, cudnnDataType_t precision, const std::array<Value, 3>& inputs,
                  const Value& out, int64_t axis = -1) {
    DnnDescriptor& function = part(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
                                  .set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 1, &mode)
                                  .set(CUDNN_ATTR_POINTWISE_MATH_PREC, precision);
    if (axis >= 0) function.set(CUDNN_ATTR_POINTWISE_AXIS, axis);
    function.finalize();
    DnnDescriptor& operation = part(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
                                   .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function)
                                   .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, *out.descriptor);
    constexpr DnnDescriptor::Attribute kInputs[] = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                                    CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                                    CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].descriptor != nullptr) operation.set(kInputs[i], *inputs[i].descriptor);
    }
    return add(operation, out);
  }
  Value apply(cudnnPointwiseMode_t mode, const Value& a, const Value& b = {}, const Value& out = {}) {
    return pointwise(mode, CUDNN_DATA_FLOAT, {a, b}, out.descriptor != nullptr ? out : temporary(a.sizes));
  }

  Value product(const Value& a, const Value& b, const Value& out) {
    DnnDescriptor& function = part(CUDNN_BACKEND_MATMUL_DESCRIPTOR).set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT);
    function.finalize();
    return add(part(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
                   .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, function)
                   .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, *a.descriptor)
                   .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, *b.descriptor)
                   .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, *out.descriptor),
               out);
  }

  Value reduce(cudnnReduceTensorOp_t mode, const Value& x, const Value& out) {
    DnnDescriptor& function = part(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
                                  .set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, 1, &mode)
                                  .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_DATA_FLOAT);
    function.finalize();
    return add(part(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
                   .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, function)
                   .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, *x.descriptor)
                   .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, *out.descriptor),
               out);
  }

  // The result is in 16 bits.
  Value transpose(const Value& x) {
    const Value out = temporary(swapped(x.sizes), narrow_, swapped(x.strides));
    return add(part(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
                   .set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, *x.descriptor)
                   .set(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, *out.descriptor),
               out);
  }

  // One for each weight that dropout keeps, and zero for the others.
  Value draw() {
    const cudnnRngDistribution_t distribution = CUDNN_RNG_DISTRIBUTION_BERNOULLI;
    const double probability = 1.0 - in_.dropout;
    DnnDescriptor& function = part(CUDNN_BACKEND_RNG_DESCRIPTOR)
                                  .set(CUDNN_ATTR_RNG_DISTRIBUTION, CUDNN_TYPE_RNG_DISTRIBUTION, 1, &distribution)
                                  .set(CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, CUDNN_TYPE_DOUBLE, 1, &probability);
    function.finalize();
    const auto number = [&](Id id) { return operand(id, CUDNN_DATA_INT64, {1, 1, 1, 1}, {1, 1, 1, 1}); };
    const Value seed = number(kSeed);
    const Value offset = number(kOffset);
    const Value out = temporary(scores_);
    return add(part(CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR)
                   .set(CUDNN_ATTR_OPERATION_RNG_DESC, function)
                   .set(CUDNN_ATTR_OPERATION_RNG_SEED, *seed.descriptor)
                   .set(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC, *offset.descriptor)
                   .set(CUDNN_ATTR_OPERATION_RNG_YDESC, *out.descriptor),
               out);
  }

  AttentionGraph& graph_;
  const AttentionCall& call_;
  const AttentionForward& in_;
  const AttentionShape& shape_;
  int64_t next_id_ = kIds;
  std::vector<cudnnBackendDescriptor_t> operations_;
  cudnnDataType_t narrow_;
  Sizes scores_;
  Sizes per_query_;
  Value q_;
  Value k_;
  Value scale_;
};

AttentionGraph::AttentionGraph(const AttentionCall& call, const NameCard& name_card, bool dynamic_shapes) {
  const Builder builder(*this, call);
  DnnDescriptor& graph = parts_.emplace_back(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, builder.operations().size(),
            builder.operations().data());
  graph.set(CUDNN_ATTR_OPERATIONGRAPH_IS_DYNAMIC_SHAPE_ENABLED, dynamic_shapes);
  name_card(graph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  check(graph.try_finalize(), "describe an attention");
}

void AttentionGraph::bind(const AttentionCall& call, void* workspace,
                          const std::function<void(const DnnDescriptor&)>& execute) const {
  const AttentionBackward& all = call.operands;
  const AttentionForward& in = all.forward;
  // They are aligned as their descriptors say.
  struct alignas(kVectorBytes) Scalar {
    std::byte bytes[sizeof(float)];
  };
  std::deque<Scalar> scalars;
  const auto held = [&](const auto& value) { return memcpy(scalars.emplace_back().bytes, &value, sizeof value); };
  // Indexed by Id.
  const void* const addresses[kIds] = {nullptr,
                                       in.q.buffer.data,
                                       in.k.buffer.data,
                                       in.v.buffer.data,
                                       in.y.buffer.data,
                                       in.log_sums,
                                       all.dy.buffer.data,
                                       all.dq.buffer.data,
                                       all.dk.buffer.data,
                                       all.dv.buffer.data,
                                       call.products,
                                       call.dq_sums,
                                       in.key,
                                       call.random_offset,
                                       held(in.scale)};
  std::vector<int64_t> ids = operands_;
  std::vector<const void*> pointers;
  pointers.reserve(ids.size() + constants_.size());
  for (const int64_t id : ids) pointers.push_back(addresses[id]);
  for (const Constant& constant : constants_) {
    ids.push_back(constant.id);
    pointers.push_back(std::visit(held, constant.value));
  }
  DnnDescriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids.size(), ids.data())
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers.size(), pointers.data())
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace)
      .finalize();
  execute(pack);
}

}  // namespace berth::kernels::cuda

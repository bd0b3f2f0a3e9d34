#include "kernels/cpu/conv/fused.h"

#include <algorithm>

#include "kernels/cpu/conv/convolution.h"

namespace berth::kernels::cpu {
namespace {

constexpr int kLanes = Packet::kWidth;
// Rows that are computed together, which hides the latency of an activation even with one packet of channels.
constexpr int kRowsAtOnce = 4;
constexpr int kRowsAhead = 16;

// One packet of columns in each of kRows rows. Unless kWhole, only the first `count` columns exist.
template <int kRows, bool kWhole>
struct Stack {
  using L = Packets<kRows>;
  int64_t row;
  int64_t col;
  int64_t count;

  static BERTH_KERNEL Packet part_of(L values, int i) {
    Packet packet;
    packet.part[0] = values.part[i];
    return packet;
  }

  // `first` is the index of the first row's first value.
  BERTH_KERNEL L read(Buffer from, int64_t first, int64_t pitch) const {
    L values;
    BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
      values.part[i] = load_up_to(from, first + i * pitch, kWhole ? kLanes : count).part[0];
    }
    return values;
  }
  BERTH_KERNEL void write(Buffer to, int64_t first, int64_t pitch, L values) const {
    BERTH_UNROLL for (int i = 0; i < kRows; ++i) {
      store_up_to(to, first + i * pitch, part_of(values, i), kWhole ? kLanes : count);
    }
  }
};

// A kernel's operands at a Stack, for its value_at() or terms_at().
template <class At, class S>
struct StackInMemory {
  const At& at;
  const S& operands;
  DType dtype;

  BERTH_KERNEL typename At::L input(int i) const {
    const Matrix& matrix = *operands.inputs[i];
    // These rows come from the second-level cache at best.
    BERTH_UNROLL for (int j = 0; j < At::L::kWidth / kLanes; ++j) {
      __builtin_prefetch(advance({matrix.buffer.data, dtype}, (at.row + kRowsAhead + j) * matrix.pitch + at.col).data);
    }
    return at.read({matrix.buffer.data, dtype}, at.row * matrix.pitch + at.col, matrix.pitch);
  }
  BERTH_KERNEL typename At::L constant(int i) const {
    const ColumnValues& values = operands.constants[i];
    const bool is_float32 = dtype == DType::kFloat32 || values.buffer.dtype == DType::kFloat32;
    return at.read({values.buffer.data, is_float32 ? DType::kFloat32 : dtype}, values.first + at.col, 0);
  }
};

// Calls visit(stack, the kernel's operands there) over a region. It is inlined for each dtype, and the kernel is a copy
// that no store can change.
template <class K, class Visit>
BERTH_KERNEL void for_stacks(const K kernel, const Region region, const Visit& visit) {
  const auto operands = kernel.sweep();
  const auto in_dtype = [&](DType dtype) BERTH_INLINE {
    const auto use = [&]<class At>(const At& at) BERTH_INLINE {
      visit(kernel, at, StackInMemory<At, decltype(operands)>{at, operands, dtype});
    };
    const auto across = [&]<int kRows>(Packets<kRows> /*rows*/, int64_t row) BERTH_INLINE {
      const int64_t end = region.col + region.cols;
      int64_t col = region.col;
      for (; col + kLanes <= end; col += kLanes) use(Stack<kRows, true>{row, col, kLanes});
      if (col < end) use(Stack<kRows, false>{row, col, end - col});
    };
    const int64_t end = region.row + region.rows;
    int64_t row = region.row;
    for (; row + kRowsAtOnce <= end; row += kRowsAtOnce) across(Packets<kRowsAtOnce>(), row);
    for (; row < end; ++row) across(Packet(), row);
  };
  operands.inputs[0]->buffer.dtype == DType::kFloat32 ? in_dtype(DType::kFloat32) : in_dtype(DType::kBFloat16);
}

// Computes a region of a Map kernel's result.
template <class K>
BERTH_KERNEL void compute(const K& map, const Region region, const Matrix to) {
  for_stacks(map, region, [&]<class At>(const K& kernel, const At& at, const auto& element) BERTH_INLINE {
    at.write({to.buffer.data, element.dtype}, (at.row - region.row) * to.pitch + at.col - region.col, to.pitch,
             kernel.template value_at<typename At::L>(element));
  });
}

class NormalizedInput final : public ComputedMatrix {
 public:
  explicit NormalizedInput(const ConvInput& input) : input_(input) {}

  // Null if the input can be read where it lies.
  const ComputedMatrix* if_needed() const {
    return input_.count > 1 || input_.parts[0].is_normalized() ? this : nullptr;
  }

  [[gnu::flatten]] void write(const Region& region, const Matrix& to) const override {
    for_parts(region, [&](const InputPart& part, const Region& own, int64_t col) {
      const Matrix share{advance(to.buffer, col), to.pitch};
      if (part.is_normalized()) return compute(NormApply{{}, part.values, part.norm, part.activation}, own, share);
      // The values are only moved, so two of bfloat16 can travel as one word.
      const int64_t per_word = to.buffer.dtype == DType::kFloat32 ? 1 : 2;
      const Words words{{part.values.buffer.data}, part.values.pitch / per_word};
      copy_rows(words.from(own.row, own.col / per_word), own.rows, own.cols / per_word,
                static_cast<float*>(share.buffer.data), to.pitch / per_word);
    });
  }

  void prefetch(const Region& region, Prefetcher& prefetcher) const override {
    for_parts(region,
              [&](const InputPart& part, const Region& own, int64_t /*col*/) { prefetcher.add(part.values, own); });
  }

 private:
  // Calls visit(part, its share of the region, that share's first column in the region).
  template <class Visit>
  void for_parts(const Region& region, const Visit& visit) const {
    int64_t first = 0;
    for (int i = 0; i < input_.count; first += input_.parts[i++].channels) {
      const int64_t begin = std::max(first, region.col);
      const int64_t end = std::min(first + input_.parts[i].channels, region.col + region.cols);
      if (begin < end)
        visit(input_.parts[i], {region.row, region.rows, begin - first, end - begin}, begin - region.col);
    }
  }

  const ConvInput& input_;
};

// The gradient of a batch norm's input.
class GradientThroughNorm final : public ComputedMatrix {
 public:
  explicit GradientThroughNorm(const NormGradientOperands& operands) : operands_(operands) {}

  [[gnu::flatten]] void write(const Region& region, const Matrix& to) const override {
    compute(NormDataGradient{{}, operands_}, region, to);
  }

  void prefetch(const Region& region, Prefetcher& prefetcher) const override {
    prefetcher.add(operands_.x, region);
    prefetcher.add(operands_.dy, region);
  }

 private:
  const NormGradientOperands& operands_;
};

// The two sums of a Reduce kernel for each band, which are later added in double.
class BandSums : public Epilogue {
 public:
  explicit BandSums(int64_t cols) : cols_(cols), pitch_(whole_packets(cols)) {}

  void reserve(int64_t bands, Scratch& scratch) override {
    bands_ = bands;
    sums_ = scratch.take<float>(bands * 2 * pitch_);
    totals_ = scratch.take<double>(2 * pitch_);
  }

 protected:
  float* sums(int64_t band, int which) const { return sums_ + (2 * band + which) * pitch_; }

  // Calls use(stack, dtype, its first terms) too.
  template <class K, class Use>
  BERTH_KERNEL void add_terms(const K& reduction, int64_t band, const Region& region, const Use& use) const {
    float* const to[] = {sums(band, 0), sums(band, 1)};
    for (float* each : to) std::fill_n(each + region.col, whole_packets(region.cols), 0.0F);
    for_stacks(reduction, region, [&]<class At>(const K& kernel, const At& at, const auto& element) BERTH_INLINE {
      typename At::L terms[2];
      kernel.terms_at(element, terms);
      use(at, element.dtype, terms[0]);
      BERTH_UNROLL for (int s = 0; s < 2; ++s) {
        Packet sum = At::part_of(terms[s], 0);
        BERTH_UNROLL for (int i = 1; i < At::L::kWidth / kLanes; ++i) sum = sum + At::part_of(terms[s], i);
        store(to[s], at.col, load<Packet>(to[s], at.col) + sum);
      }
    });
  }

  // add(band, col, first total, second total) adds a band's sums for one column.
  template <class K, class Add>
  void add_bands(const K& kernel, const Add& add) const {
    std::fill_n(totals_, 2 * pitch_, 0.0);
    for (int64_t band = 0; band < bands_; ++band) {
      for (int64_t col = 0; col < cols_; ++col) add(band, col, totals_[col], totals_[pitch_ + col]);
    }
    for (int64_t col = 0; col < cols_; ++col) {
      kernel.finish(col, {static_cast<float>(totals_[col]), static_cast<float>(totals_[pitch_ + col])});
    }
  }

 private:
  int64_t cols_;
  int64_t pitch_;
  int64_t bands_ = 0;
  float* sums_ = nullptr;
  double* totals_ = nullptr;
};

// The kernel sums distances from one of its rows, which may not have been computed yet. So each band sums distances
// from a row of its own, and finish() moves them to the kernel's.
class Statistics final : public BandSums {
 public:
  explicit Statistics(const NormFromBatch& kernel) : BandSums(kernel.cols), kernel_(kernel) {}

  void reserve(int64_t bands, Scratch& scratch) override {
    BandSums::reserve(bands, scratch);
    rows_ = scratch.take<int64_t>(bands);
    pivots_ = scratch.take<float>(bands * kernel_.cols);
    own_pivots_ = scratch.take<float>(kernel_.cols);
  }

  void prefetch(const Region& /*region*/, Prefetcher& /*prefetcher*/) const override {}

  [[gnu::flatten]] void take(int64_t band, const Region& region) const override {
    NormFromBatch own = kernel_;
    own.rows = region.rows;
    own.x.buffer = advance(own.x.buffer, region.row * own.x.pitch);
    if (region.col == 0) rows_[band] = region.rows;
    copy_pivots(own, region.col, region.cols, pivots_ + band * kernel_.cols);
    add_terms(own, band, {0, region.rows, region.col, region.cols},
              [](const auto& /*at*/, DType /*dtype*/, auto /*distances*/) {});
  }

  void finish() const {
    copy_pivots(kernel_, 0, kernel_.cols, own_pivots_);
    add_bands(kernel_, [&](int64_t band, int64_t col, double& distances, double& squares) {
      const double shift = double{pivots_[band * kernel_.cols + col]} - own_pivots_[col];
      const double own = sums(band, 0)[col];
      const double moved = own + static_cast<double>(rows_[band]) * shift;
      distances += moved;
      squares += sums(band, 1)[col] + shift * (own + moved);
    });
  }

 private:
  static void copy_pivots(const NormFromBatch& kernel, int64_t col, int64_t cols, float* to) {
    copy_rows(Words::of(kernel.x).from(kernel.pivot_row(), col), 1, cols, to + col, cols);
  }

  const NormFromBatch& kernel_;
  int64_t* rows_ = nullptr;
  float* pivots_ = nullptr;
  float* own_pivots_ = nullptr;
};

// Takes dx through the activation of the batch norm before the convolution, and sums that norm's gradients.
class InputNormGradient final : public BandSums {
 public:
  explicit InputNormGradient(const FusedConvBackward& kernel)
      : BandSums(kernel.input_norm.cols), kernel_(kernel.input_norm) {
    kernel_.in.activation = kernel.x.parts[0].activation;
  }

  void prefetch(const Region& region, Prefetcher& prefetcher) const override { prefetcher.add(kernel_.in.x, region); }

  [[gnu::flatten]] void take(int64_t band, const Region& region) const override {
    add_terms(kernel_, band, region, [dx = kernel_.in.dy](const auto& at, DType dtype, auto through) BERTH_INLINE {
      at.write({dx.buffer.data, dtype}, at.row * dx.pitch + at.col, dx.pitch, through);
    });
  }

  void finish() const {
    add_bands(kernel_, [&](int64_t band, int64_t col, double& first, double& second) {
      first += sums(band, 0)[col];
      second += sums(band, 1)[col];
    });
  }

 private:
  NormParameterGradient kernel_;
};

// Adds the bias, applies the activation and adds the residual, in place.
class Activate final : public Epilogue {
 public:
  explicit Activate(const InferenceConv& kernel)
      : map_{kernel.conv.y, kernel.residual, const_cast<float*>(kernel.conv.bias), kernel.activation} {}

  bool needs_whole_bands() const override { return false; }
  void reserve(int64_t /*bands*/, Scratch& /*scratch*/) override {}

  void prefetch(const Region& region, Prefetcher& prefetcher) const override {
    if (map_.residual.buffer.data != nullptr) prefetcher.add(map_.residual, region);
  }

  [[gnu::flatten]] void take(int64_t /*band*/, const Region& region) const override {
    compute(map_, region, {advance(map_.y.buffer, region.row * map_.y.pitch + region.col), map_.y.pitch});
  }

 private:
  struct Map {
    Matrix y;
    Matrix residual;
    float* bias;
    Activation activation;

    BERTH_KERNEL Operands<2, 1> sweep() const { return {{&y, &residual}, {bias}}; }
    template <class L, class Element>
    BERTH_KERNEL L value_at(const Element& element) const {
      const L value = activate(activation, element.input(0) + element.constant(0));
      return residual.buffer.data != nullptr ? value + element.input(1) : value;
    }
  };

  Map map_;
};

// Returns the size of the packed weights.
int64_t run_fused(const InferenceConv& kernel, Scratch& scratch) {
  PackedWeights packed{kernel.packed, kernel.is_packed};
  Activate activate(kernel);
  const bool is_plain = kernel.activation == Activation::kNone && kernel.residual.buffer.data == nullptr;
  ConvForward conv = kernel.conv;
  if (!is_plain) conv.bias = nullptr;
  run(conv, scratch, {.epilogue = is_plain ? nullptr : &activate, .packed = &packed});
  return packed.size;
}

void run_fused(const FusedConvForward& kernel, Scratch& scratch) {
  const NormalizedInput x(kernel.x);
  Statistics statistics(kernel.statistics);
  run(ConvForward{kernel.shape, kernel.x.parts[0].values, kernel.weights, kernel.bias, kernel.y}, scratch,
      {x.if_needed(), kernel.has_statistics() ? &statistics : nullptr});
  if (kernel.has_statistics() && !scratch.measuring()) statistics.finish();
}

void run_fused(const FusedConvBackward& kernel, Scratch& scratch) {
  const NormalizedInput x(kernel.x);
  const GradientThroughNorm through_norm(kernel.output);
  const ComputedMatrix* dy = kernel.normalizes_output() ? &through_norm : nullptr;

  // The two gradients use the same scratch memory in turn.
  Scratch for_weights = scratch;
  run(ConvWeightGradient{kernel.shape, kernel.x.parts[0].values, kernel.output.dy, kernel.weight_parts}, for_weights,
      {x.if_needed(), dy});

  InputNormGradient input_norm(kernel);
  run(ConvDataGradient{kernel.shape, kernel.output.dy, kernel.weights, kernel.dx, kernel.accumulate_dx}, scratch,
      {dy, kernel.finishes_input_norm() ? &input_norm : nullptr});
  if (kernel.finishes_input_norm() && !scratch.measuring()) input_norm.finish();
  if (for_weights.taken() > scratch.taken()) scratch = for_weights;
}

}  // namespace

bool can_fuse(DType dtype) { return dtype == DType::kFloat32 || dtype == DType::kBFloat16; }

bool fusion_pays(const ConvShape& shape, DType dtype) {
  const auto fits = [](int channels) { return channels % kFusedChannels == 0 && channels <= ComputedMatrix::kMaxCols; };
  // Fusion saves passes over the images, and costs two over the weight gradient.
  const int64_t pixels = int64_t{shape.batch} * shape.y.out * shape.x.out;
  const int64_t weights_per_output = int64_t{shape.y.kernel} * shape.x.kernel * shape.in_channels;
  return can_fuse(dtype) && shape.groups == 1 && fits(shape.in_channels) && fits(shape.out_channels) &&
         pixels >= 2 * weights_per_output;
}

int64_t packed_weight_floats(const InferenceConv& kernel) {
  Scratch measure;
  return can_fuse(kernel.conv.x.buffer.dtype) ? run_fused(kernel, measure) : 0;
}

bool run_if_fused(const Kernel& kernel, Scratch& scratch) {
  const auto* forward = kernel.get_if<FusedConvForward>();
  const auto* backward = kernel.get_if<FusedConvBackward>();
  const auto* inference = kernel.get_if<InferenceConv>();
  if (forward != nullptr) run_fused(*forward, scratch);
  if (backward != nullptr) run_fused(*backward, scratch);
  if (inference != nullptr) run_fused(*inference, scratch);
  return forward != nullptr || backward != nullptr || inference != nullptr;
}

}  // namespace berth::kernels::cpu

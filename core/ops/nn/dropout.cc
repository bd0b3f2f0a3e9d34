#include "berth/core/ops/dropout.h"

#include "berth/core/ops/creation.h"
#include "core/ops/building_blocks.h"
#include "kernels/shared/elementwise/dropout.h"

namespace berth {

Tensor draw_key(const Op& op, const Tensor& random_state) {
  op.require(random_state.defined() && random_state.dtype() == DType::kFloat32 && random_state.shape() == Shape{4} &&
                 random_state.is_contiguous(),
             "the random state is {}, expected one from make_random_state()",
             random_state.defined() ? to_string(random_state) : "an undefined tensor");
  const Tensor key = allocate(random_state.device(), {}, DType::kInt64);
  runtime::launch(key.device(), kernels::DrawKey{{1}, data(random_state), data<uint64_t>(key)});
  note_write(random_state);
  return op.input(key, "the key");
}

DropoutMask::DropoutMask(const Op& op, float probability, const Tensor& random_state) : probability_(probability) {
  op.require(probability >= 0 && probability <= 1, "the dropout probability is {}, expected 0 to 1", probability);
  if (drops()) key_ = draw_key(op, random_state);
}

void DropoutMask::apply(const Target& out, const Tensor& x, uint64_t part) const {
  runtime::launch(
      x.device(),
      kernels::Dropout{
          {1, x.numel()}, buffer(x), buffer(out.tensor), probability_, data<uint64_t>(key_), part, out.accumulate});
}

Tensor make_random_state(uint64_t seed) {
  const auto digit = [seed](int place) { return static_cast<float>((seed >> 24 * place) % kernels::kMaxCounted); };
  return constant({digit(0), digit(1), 0, 0}, {4});
}

Tensor dropout(const Tensor& x, float probability, const Tensor& random_state) {
  const Op op({"dropout", "Dropout"}, x);
  Tensor input = op.floating_input(x, "x");
  const DropoutMask mask(op, probability, random_state);
  if (!mask.drops()) return input;
  Tensor y = op.output(x.shape(), x.dtype());
  mask.apply(y, as_packed(input));
  if (!Op::records({input})) return y;

  op.record(y, {input}, [mask](const Tensor& gradient, Gradients& inputs) {
    const Tensor dy = as_packed(gradient);
    write_over(dy, inputs, 0, [&](const Target& dx) { mask.apply(dx, dy); });
  });
  return y;
}

}  // namespace berth

#include "kernels/shared/spatial/grid_sample.h"

#include "berth/core/ops/spatial.h"
#include "core/op_trace.h"
#include "core/ops/nn/images.h"
#include "core/ops/scatter.h"

namespace berth {
namespace {

// The pixels and weights of a grid's points. They take four times the grid's memory, so backward() finds them again.
class Sampling {
 public:
  Sampling(const Shape& images, const Tensor& grid, const GridSampleOptions& options)
      : images_(images), grid_(as_packed(converted(grid, DType::kFloat32))), points_(rows(grid)) {
    const auto axis = [&options](int64_t size) {
      return kernels::GridAxis{static_cast<int>(size), options.align_corners,
                               static_cast<kernels::GridPadding>(options.padding)};
    };
    across_ = axis(images[2]);
    down_ = axis(images[1]);
    const int count = options.mode == GridSampleOptions::kNearest ? 1 : 4;
    pixels_ = allocate(grid.device(), {images[0], points_ / images[0] * count, 1}, DType::kInt32);
    weights_ = allocate(grid.device(), pixels_.shape(), DType::kFloat32);
    taps_ = {data<int32_t>(pixels_), data(weights_), count};
    runtime::launch(grid.device(), kernels::FindTaps{{1, points_, 8}, data(grid_), across_, down_, taps_});
  }

  void sample(const Tensor& y, const Tensor& x) const {
    runtime::launch(y.device(),
                    kernels::GridSample{{points_, cols(x), taps_.count}, operands(as_packed(x)), buffer(y)});
  }

  void image_gradient(const Target& dx, const Tensor& dy) const {
    clear(dx);
    scatter_into(reshaped(dx.tensor, {images_[0], images_[1] * images_[2], images_[3]}), 1, pixels_, dy,
                 {.add = true, .weights = weights_, .shift = taps_.count == 4 ? 2 : 0});
  }

  void grid_gradient(const Target& dgrid, const Tensor& x, const Tensor& dy) const {
    if (taps_.count == 1) return clear(dgrid);
    const Tensor wide = allocate_like(grid_);
    runtime::launch(
        dy.device(),
        kernels::GridGradient{
            {points_, cols(x), 8}, operands(as_packed(x)), data(grid_), across_, down_, buffer(dy), data(wide)});
    copy(dgrid, wide);
  }

 private:
  kernels::SampledImages operands(const Tensor& x) const {
    return {buffer(x), static_cast<uint32_t>(images_[1] * images_[2]), static_cast<uint32_t>(points_ / images_[0]),
            taps_};
  }

  Shape images_;
  Tensor grid_;
  int64_t points_;
  kernels::GridAxis across_;
  kernels::GridAxis down_;
  Tensor pixels_;
  Tensor weights_;
  kernels::GridTaps taps_;
};

}  // namespace

Tensor grid_sample(const Tensor& x, const Tensor& grid, const GridSampleOptions& options) {
  BERTH_TRACE_OP("grid_sample", grid_sample(x, grid, options), x, grid, options.mode, options.padding,
                 options.align_corners);
  const Op op({"grid_sample", "GridSample"}, x);
  const Tensor images = image_input(op, x);
  const Tensor points = op.floating_input(grid, "the grid");
  op.require(grid.rank() == 4 && grid.shape()[0] == x.shape()[0] && cols(grid) == 2,
             "the grid has shape {}, expected [{}, H', W', 2]", grid.shape(), x.shape()[0]);
  op.require(x.shape()[1] > 0 && x.shape()[2] > 0, "x has shape {}, expected images with at least one pixel",
             x.shape());
  op.require(rows(grid) <= INT32_MAX / 4, "the grid has shape {}, expected under 2^29 points", grid.shape());
  Shape shape = grid.shape();
  shape[3] = cols(x);
  Tensor y = op.output(shape, x.dtype());
  if (y.numel() > 0) Sampling(x.shape(), points, options).sample(y, images);
  if (!Op::records({images, points})) return y;
  if (y.numel() == 0) {
    op.record(y, {images, points}, zero_gradients(2));
    return y;
  }

  op.record(y, {images, points},
            [options, sizes = x.shape(), x = save_optional(points.requires_grad() ? images : Tensor()),
             grid = Saved(points)](const Tensor& gradient, Gradients& inputs) {
              const Tensor dy = as_packed(gradient);
              const Sampling sampling(sizes, grid.get(), options);
              if (inputs.needed(0)) sampling.image_gradient(inputs.packed_target(0), dy);
              if (inputs.needed(1)) sampling.grid_gradient(inputs.target(1), restore(x), dy);
            });
  return y;
}

}  // namespace berth

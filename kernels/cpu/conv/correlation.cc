#include "kernels/cpu/conv/correlation.h"

#include <algorithm>
#include <climits>
#include <numeric>

namespace berth::kernels::cpu {

CorrelationAxis CorrelationAxis::forward(const ConvAxis& axis) {
  return {.in = axis.in,
          .out = axis.out,
          .kernel = axis.kernel,
          .in_stride = axis.stride,
          .tap_step = axis.dilation,
          .lowest = -axis.padding,
          .span = (axis.kernel - 1) * axis.dilation + 1,
          .phases = {{.outputs = axis.out, .first_in = -axis.padding, .taps = axis.kernel}}};
}

CorrelationAxis CorrelationAxis::gradient(const ConvAxis& axis) {
  const int common = std::gcd(axis.stride, axis.dilation);
  CorrelationAxis result{.in = axis.out,
                         .out = axis.in,
                         .kernel = axis.kernel,
                         .out_stride = axis.stride,
                         .tap_step = axis.dilation / common,
                         .weight_step = -axis.stride / common};
  int lowest = INT_MAX;
  int highest = INT_MIN;
  for (int first = 0; first < std::min(axis.stride, axis.in); ++first) {
    Phase& phase = result.phases.emplace_back(
        Phase{.first_out = first, .outputs = static_cast<int>(divide_up(axis.in - first, axis.stride))});
    for (int weight = axis.kernel - 1; weight >= 0; --weight) {
      const int distance = first + axis.padding - weight * axis.dilation;
      if (distance % axis.stride != 0) continue;
      if (phase.taps++ == 0) {
        phase.first_in = distance / axis.stride;
        phase.first_weight = weight;
      }
      lowest = std::min(lowest, distance / axis.stride);
      highest = std::max(highest, distance / axis.stride);
    }
  }
  if (lowest <= highest) {
    result.lowest = lowest;
    result.span = highest - lowest + 1;
  }
  return result;
}

Correlation::Correlation(const ConvForward& kernel)
    : batch(kernel.shape.batch),
      groups(kernel.shape.groups),
      in_channels(kernel.shape.in_channels / groups),
      out_channels(kernel.shape.out_channels / groups),
      y(CorrelationAxis::forward(kernel.shape.y)),
      x(CorrelationAxis::forward(kernel.shape.x)),
      in(kernel.x),
      weights(kernel.weights),
      bias(kernel.bias),
      out(kernel.y) {}

Correlation::Correlation(const ConvDataGradient& kernel)
    : batch(kernel.shape.batch),
      groups(kernel.shape.groups),
      in_channels(kernel.shape.out_channels / groups),
      out_channels(kernel.shape.in_channels / groups),
      y(CorrelationAxis::gradient(kernel.shape.y)),
      x(CorrelationAxis::gradient(kernel.shape.x)),
      in(kernel.dy),
      weights(kernel.weights),
      is_gradient(true),
      out(kernel.dx),
      accumulate(kernel.accumulate) {}

Correlation& Correlation::pair_channels() {
  pairs = in_channels % 2 == 0 && Words::can_pair_cols(in) && (is_gradient || Words::can_pair_cols({weights}));
  if (!pairs) return *this;
  in_channels /= 2;
  const Words words = Words::pairing_cols(in);
  in = {words.buffer, words.pitch};
  return *this;
}

void Correlation::pack_weights(int group, const Phase& along_y, const Phase& along_x, int64_t panel,
                               float* packed) const {
  const int64_t taps = int64_t{y.kernel} * x.kernel;
  const Panels layout = panels(along_y, along_x);
  if (!is_gradient) {
    const Words filters = pairs ? Words::pairing_cols({weights, 2 * layout.depth}) : Words{weights, layout.depth};
    return pack_panel(filters.from(int64_t{group} * out_channels, 0), true, layout.depth, layout, panel, 0, packed);
  }
  const Words filters = (pairs ? Words::pairing_rows : Words::of)({weights, taps * out_channels});
  for (int64_t i = 0; i < along_y.taps; ++i) {
    for (int64_t j = 0; j < along_x.taps; ++j) {
      const int64_t tap =
          (along_y.first_weight + i * y.weight_step) * x.kernel + along_x.first_weight + j * x.weight_step;
      pack_panel(filters.from(int64_t{group} * in_channels, tap * out_channels), false, in_channels, layout, panel,
                 (i * along_x.taps + j) * in_channels, packed);
    }
  }
}

void copy_patch(const Source& image, int channels, const CorrelationAxis& y, const CorrelationAxis& x,
                int64_t first_row, int64_t rows, int64_t cols, float* patch) {
  const int64_t width = x.inputs_for(cols);
  const int64_t begin = std::clamp<int64_t>(-x.lowest, 0, width);
  const int64_t end = std::clamp<int64_t>(x.in - x.lowest, begin, width);
  for (int64_t i = 0; i < y.inputs_for(rows); ++i, patch += width * channels) {
    const int64_t row = first_row * y.in_stride + y.lowest + i;
    if (row < 0 || row >= y.in) {
      std::fill_n(patch, width * channels, 0.0F);
      continue;
    }
    std::fill_n(patch, begin * channels, 0.0F);
    image.from(row * x.in + x.lowest + begin, 0).copy(end - begin, channels, patch + begin * channels, channels);
    std::fill(patch + end * channels, patch + width * channels, 0.0F);
  }
}

void prefetch_patch(const Source& image, int channels, const CorrelationAxis& y, const CorrelationAxis& x,
                    int64_t first_row, int64_t rows, Prefetcher& prefetcher) {
  const int64_t top = first_row * y.in_stride + y.lowest;
  const int64_t begin = std::clamp<int64_t>(top, 0, y.in);
  const int64_t end = std::clamp<int64_t>(top + y.inputs_for(rows), begin, y.in);
  image.from(begin * x.in, 0).prefetch((end - begin) * x.in, channels, prefetcher);
}

namespace {

// A band of output rows, whose inputs are copied to a patch that stays in the second-level cache.
struct Bands {
  explicit Bands(const Correlation& c)
      : total_rows(c.y.phases[0].outputs), cols(c.x.phases[0].outputs), pitch(c.x.inputs_for(cols) * c.in_channels) {
    const int64_t fitting = std::max<int64_t>(32768 / (pitch * c.y.in_stride), divide_up(96, cols));
    count = divide_up(total_rows, fitting);
    // A few tasks should be an even number. The bands must not depend on the number of threads.
    const int64_t tasks = c.batch * count * c.groups * Panels{1, c.out_channels}.count();
    if (tasks < 8 && tasks % 2 == 1) ++count;
    rows = divide_up(total_rows, count);
    count = divide_up(total_rows, rows);
  }

  int64_t total_rows;
  int64_t cols;
  int64_t pitch;  // Of the patch's rows.
  int64_t rows;
  int64_t count;
};

// One of them, for one group. They are numbered through the batch.
struct Band {
  Band(const Correlation& c, const Bands& bands, int64_t number, int64_t group)
      : image(c.source().from(number / bands.count * c.y.in * c.x.in, group * c.in_channels)),
        top(number % bands.count * bands.rows),
        rows(std::min(bands.rows, bands.total_rows - top)) {
    const int64_t first = top * c.y.out_stride;
    out = {(number / bands.count * c.y.out + first) * c.x.out,
           std::min(rows * c.y.out_stride, c.y.out - first) * c.x.out, group * c.out_channels, c.out_channels};
  }

  Source image;
  int64_t top;
  int64_t rows;
  Region out;  // Of all phases.
};

// What one pair of phases needs in every band.
struct Pass {
  const Phase* y;
  const Phase* x;
  Panels panels;
  float* weights;
  int64_t* patch_rows;
  int64_t* out_rows;
  int64_t* run_starts;
  int64_t runs = 0;
  int64_t run_length = 0;

  void fill_tables(const Correlation& c, const Bands& bands) {
    for (int64_t i = 0, at = 0; i < bands.rows; ++i) {
      for (int64_t j = 0; j < x->outputs; ++j, ++at) {
        patch_rows[at] = i * c.y.in_stride * bands.pitch + j * c.x.in_stride * c.in_channels;
        out_rows[at] =
            ((y->first_out + i * c.y.out_stride) * c.x.out + x->first_out + j * c.x.out_stride) * c.out.pitch;
      }
    }
    const int taps_per_run = c.x.tap_step == 1 ? x->taps : 1;
    run_length = int64_t{taps_per_run} * c.in_channels;
    for (int64_t i = 0; i < y->taps; ++i) {
      for (int64_t j = 0; j < x->taps; j += taps_per_run) {
        run_starts[runs++] = (y->first_in - c.y.lowest + i * c.y.tap_step) * bands.pitch +
                             (x->first_in - c.x.lowest + j * c.x.tap_step) * c.in_channels;
      }
    }
  }
};

}  // namespace

void correlate_directly(const Correlation& c, Scratch& scratch) {
  const Bands bands(c);
  std::vector<Pass> passes;
  for (const Phase& y : c.y.phases) {
    for (const Phase& x : c.x.phases) {
      passes.push_back({.y = &y,
                        .x = &x,
                        .panels = c.panels(y, x),
                        .weights = c.fusion.take_packed(c.groups * c.panels(y, x).size(), scratch),
                        .patch_rows = scratch.take<int64_t>(bands.rows * x.outputs),
                        .out_rows = scratch.take<int64_t>(bands.rows * x.outputs),
                        .run_starts = scratch.take<int64_t>(int64_t{y.taps} * x.taps)});
    }
  }
  const auto patches = scratch.take_per_thread<float>(c.y.inputs_for(bands.rows) * bands.pitch);
  Epilogue* const epilogue = c.fusion.epilogue;
  if (epilogue != nullptr) epilogue->reserve(c.batch * bands.count, scratch);
  if (scratch.measuring()) return;

  for (Pass& pass : passes) pass.fill_tables(c, bands);
  const int64_t panels = passes[0].panels.count();
  parallel_for(c.fusion.must_pack() ? c.groups * panels : 0, [&](int64_t task, int /*thread*/) {
    const int group = static_cast<int>(task / panels);
    for (const Pass& pass : passes) {
      c.pack_weights(group, *pass.y, *pass.x, task % panels, pass.weights + group * pass.panels.size());
    }
  });

  const int64_t pieces = c.batch * bands.count * c.groups;
  const int64_t parts = panel_parts(passes[0].panels, pieces);
  parallel_for(pieces * parts, [&](int64_t task, int thread) {
    const int64_t group = task / parts % c.groups;
    const int64_t number = task / parts / c.groups;
    const Band band(c, bands, number, group);
    copy_patch(band.image, c.in_channels, c.y, c.x, band.top, band.rows, bands.cols, patches[thread]);

    Region own = passes[0].panels.share(band.out.row, band.out.rows, task % parts, parts);
    own.col += band.out.col;
    const auto rows_of = [&](const Pass& pass) {
      return std::min(bands.rows, pass.y->outputs - band.top) * pass.x->outputs;
    };
    int64_t work = 0;
    for (const Pass& pass : passes) work += rows_of(pass) * pass.panels.size();
    Prefetcher prefetcher(work);
    if (parts == 1 && task + 1 < pieces) {
      const Band next(c, bands, (task + 1) / c.groups, (task + 1) % c.groups);
      prefetch_patch(next.image, c.in_channels, c.y, c.x, next.top, next.rows, prefetcher);
      if (epilogue != nullptr) epilogue->prefetch(own, prefetcher);
      prefetcher.add(c.out, next.out);
    }
    for (const Pass& pass : passes) {
      multiply({.rows = rows_of(pass),
                .left = patches[thread],
                .left_rows = pass.patch_rows,
                .runs = pass.runs,
                .run_starts = pass.run_starts,
                .run_length = pass.run_length,
                .right = pass.weights + group * pass.panels.size(),
                .panels = pass.panels,
                .bias = c.bias != nullptr ? c.bias + group * c.out_channels : nullptr,
                .out = advance(c.out.buffer, band.out.row * c.out.pitch + band.out.col),
                .out_rows = pass.out_rows,
                .accumulate = c.accumulate,
                .pairs = c.pairs,
                .prefetcher = &prefetcher},
               task % parts, parts);
    }
    if (epilogue != nullptr) epilogue->take(number, own);
  });
}

}  // namespace berth::kernels::cpu

// Along each axis, y = A^T [(G g) * (B^T d)] for 6 inputs d and 3 weights g, and so dg = G^T [(A dy) * (B^T d)]. The
// polynomials are evaluated at 0, +-1/sqrt(2), +-sqrt(2) and infinity, which rounds less than the usual 0, +-1, +-2.
// Each of the 36 points is then one matrix product over the channels, or over the tiles for the weight gradient.
#include "kernels/cpu/conv/winograd.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "kernels/cpu/conv/point_products.h"
#include "kernels/cpu/conv/weight_gradient.h"

namespace berth::kernels::cpu {
namespace {

template <size_t N>
using Line = std::array<Packet, N>;

constexpr int kPoints = 36;
constexpr int kLanes = Packet::kWidth;
constexpr float kHigh = std::numbers::sqrt2_v<float>;
constexpr float kLow = kHigh / 2;
// One over the product of a point's distances from the other finite points.
constexpr float kLowWeight = -2.0F / 3;
constexpr float kHighWeight = 1.0F / 6;

BERTH_KERNEL Packet operator*(float factor, Packet value) { return Packet(factor) * value; }

// B^T
BERTH_KERNEL Line<6> spread_inputs(const Line<6>& d) {
  const Packet low_even = d[4] - 2.0F * d[2];
  const Packet low_odd = d[3] - 2.0F * d[1];
  const Packet high_even = d[4] - 0.5F * d[2];
  const Packet high_odd = d[3] - 0.5F * d[1];
  return {d[0] + d[4] - 2.5F * d[2],    low_even + kLow * low_odd,    low_even - kLow * low_odd,
          high_even + kHigh * high_odd, high_even - kHigh * high_odd, d[1] + d[5] - 2.5F * d[3]};
}

// G
BERTH_KERNEL Line<6> spread_weights(const Line<3>& g) {
  const Packet low_even = kLowWeight * (g[0] + 0.5F * g[2]);
  const Packet high_even = kHighWeight * (g[0] + 2.0F * g[2]);
  return {g[0],
          low_even + kLowWeight * kLow * g[1],
          low_even - kLowWeight * kLow * g[1],
          high_even + kHighWeight * kHigh * g[1],
          high_even - kHighWeight * kHigh * g[1],
          g[2]};
}

// G^T
BERTH_KERNEL Line<3> gather_weights(const Line<6>& m) {
  const Packet low = kLowWeight * (m[1] + m[2]);
  const Packet high = kHighWeight * (m[3] + m[4]);
  return {m[0] + low + high, kLowWeight * kLow * (m[1] - m[2]) + kHighWeight * kHigh * (m[3] - m[4]),
          m[5] + 0.5F * low + 2.0F * high};
}

// A
BERTH_KERNEL Line<6> spread_outputs(const Line<4>& y) {
  const Packet low_even = y[0] + 0.5F * y[2];
  const Packet low_odd = y[1] + 0.5F * y[3];
  const Packet high_even = y[0] + 2.0F * y[2];
  const Packet high_odd = y[1] + 2.0F * y[3];
  return {y[0],
          low_even + kLow * low_odd,
          low_even - kLow * low_odd,
          high_even + kHigh * high_odd,
          high_even - kHigh * high_odd,
          y[3]};
}

// A^T
BERTH_KERNEL Line<4> gather_outputs(const Line<6>& m) {
  const Packet low_even = m[1] + m[2];
  const Packet low_odd = kLow * (m[1] - m[2]);
  const Packet high_even = m[3] + m[4];
  const Packet high_odd = kHigh * (m[3] - m[4]);
  return {m[0] + low_even + high_even, low_odd + high_odd, 0.5F * low_even + 2.0F * high_even,
          m[5] + 0.5F * low_odd + 2.0F * high_odd};
}

// A square of packets in memory.
template <DType kDType = DType::kFloat32>
struct Square {
  void* data;
  int64_t row_step;
  int64_t col_step;

  Buffer buffer() const { return {data, kDType}; }
  void move(int64_t elements) { data = advance(buffer(), elements).data; }
};

// The 36 points of one tile or filter, `step` apart.
Square<> points(float* data, int64_t step) { return {data, 6 * step, step}; }

// The squares come as six words, which fit in registers. As structs they would be copied through the stack, and that
// copy would wait for all of the previous tile's stores.
template <size_t kIn, size_t kOut, Line<kOut> (*kTransform)(const Line<kIn>&), bool kAccumulate, DType kFrom, DType kTo>
[[gnu::noinline]] void transform_square(void* source, int64_t from_row_step, int64_t from_col_step, void* target,
                                        int64_t to_row_step, int64_t to_col_step) {
  Square<kFrom> from{source, from_row_step, from_col_step};
  Square<kTo> to{target, to_row_step, to_col_step};
  Line<kOut> across[kIn];
  BERTH_UNROLL for (size_t i = 0; i < kIn; ++i, from.move(from.row_step)) {
    Line<kIn> row;
    BERTH_UNROLL for (size_t j = 0; j < kIn; ++j) row[j] = load<Packet>(from.buffer(), j * from.col_step);
    const Line<kOut> result = kTransform(row);
    BERTH_UNROLL for (size_t j = 0; j < kOut; ++j) across[i][j] = result[j];
  }
  BERTH_UNROLL for (size_t j = 0; j < kOut; ++j, to.move(to.col_step)) {
    Line<kIn> column;
    BERTH_UNROLL for (size_t i = 0; i < kIn; ++i) column[i] = across[i][j];
    const Line<kOut> result = kTransform(column);
    BERTH_UNROLL for (size_t i = 0; i < kOut; ++i) {
      const int64_t at = i * to.row_step;
      store(to.buffer(), at, kAccumulate ? result[i] + load<Packet>(to.buffer(), at) : result[i]);
    }
  }
}

// Applies a transform along both axes.
template <size_t kIn, size_t kOut, Line<kOut> (*kTransform)(const Line<kIn>&), bool kAccumulate = false, DType kFrom,
          DType kTo>
BERTH_KERNEL void transform(const Square<kFrom>& from, const Square<kTo>& to) {
  transform_square<kIn, kOut, kTransform, kAccumulate, kFrom, kTo>(from.data, from.row_step, from.col_step, to.data,
                                                                   to.row_step, to.col_step);
}

// Numbers the 4x4 tiles of a batch of outputs. A line is one row of tiles in one image.
struct Tiles {
  Tiles(int batch, int height, int width)
      : height(height),
        width(width),
        across(divide_up(width, 4)),
        down(divide_up(height, 4)),
        lines(batch * down),
        count(lines * across) {}

  // The first line that starts at this tile or after it.
  int64_t line_from(int64_t tile) const { return std::min(divide_up(tile, across), lines); }
  int64_t first_pixel(int64_t line) const { return (line / down * height + line % down * 4) * width; }
  Region pixels(int64_t first_line, int64_t end_line, int64_t first_channel, int64_t channels) const {
    return {first_pixel(first_line), first_pixel(end_line) - first_pixel(first_line), first_channel, channels};
  }

  int64_t height;
  int64_t width;
  int64_t across;
  int64_t down;
  int64_t lines;
  int64_t count;
};

// Gives one thread the kSize x kSize pixels of each tile. It copies a line at a time to a patch, with zeros around the
// image, so memory is read in order and each pixel once.
template <int kSize>
class TileReader {
 public:
  static constexpr int64_t kNoLine = -2;

  // A last packet of channels may read past the last pixel. Those lanes are never used.
  static int64_t patch_size(const Tiles& tiles, int channels) { return kSize * row_size(tiles, channels) + kLanes; }

  // `held` is the line that is in the patch.
  TileReader(const Source& images, int channels, const CorrelationAxis& y, const CorrelationAxis& x, const Tiles& tiles,
             float* patch, int64_t& held)
      : images_(images), channels_(channels), y_(y), x_(x), tiles_(tiles), patch_(patch), held_(held) {}

  Square<> pixels(int64_t tile) {
    const int64_t line = tile / tiles_.across;
    if (line != held_) read(line);
    return {patch_ + (tile - line * tiles_.across) * 4 * channels_, row_size(tiles_, channels_), channels_};
  }

  // The same, but plain float32 pixels are read where they lie, and only a tile at the image's edge is copied.
  Square<> pixels_in_place(int64_t tile) {
    const Words& words = images_.words;
    if (images_.computed != nullptr || words.buffer.dtype != DType::kFloat32 || channels_ % kLanes != 0)
      return pixels(tile);
    const int64_t line = tile / tiles_.across;
    const int64_t top = line % tiles_.down * 4 + y_.lowest;
    const int64_t left = (tile - line * tiles_.across) * 4 + x_.lowest;
    float* const image =
        static_cast<float*>(words.from(images_.row + line / tiles_.down * y_.in * x_.in, images_.col).buffer.data);
    if (top >= 0 && left >= 0 && top + kSize <= y_.in && left + kSize <= x_.in) {
      return {image + (top * x_.in + left) * words.pitch, x_.in * words.pitch, words.pitch};
    }
    float* to = patch_;
    for (int64_t y = top; y < top + kSize; ++y) {
      for (int64_t x = left; x < left + kSize; ++x, to += channels_) {
        const bool is_inside = y >= 0 && y < y_.in && x >= 0 && x < x_.in;
        const int64_t at = (y * x_.in + x) * words.pitch;
        for (int i = 0; i < channels_; i += kLanes)
          store(to, i, is_inside ? load<Packet>(image, at + i) : Packet(0.0F));
      }
    }
    return {patch_, int64_t{kSize} * channels_, channels_};
  }

  // Prefetches the lines that start among these tiles.
  void prefetch(int64_t first, int64_t end, Prefetcher& prefetcher) const {
    const int64_t begin = first_new_pixel(tiles_.line_from(first));
    images_.from(begin, 0).prefetch(first_new_pixel(tiles_.line_from(end)) - begin, channels_, prefetcher);
  }

 private:
  // The rows and columns that neighbouring tiles share.
  static constexpr int kOverlap = kSize - 4;

  static int64_t row_size(const Tiles& tiles, int channels) { return (4 * tiles.across + kOverlap) * channels; }

  int64_t first_new_pixel(int64_t line) const {
    const int64_t top = line % tiles_.down * 4;
    return (line / tiles_.down * y_.in + (top == 0 ? 0 : std::clamp<int64_t>(top + y_.lowest + kOverlap, 0, y_.in))) *
           x_.in;
  }

  void read(int64_t line) {
    const int64_t top = line % tiles_.down * 4;
    const int64_t row = row_size(tiles_, channels_);
    const int kept = line == held_ + 1 && top > 0 ? kOverlap : 0;
    std::copy_n(patch_ + 4 * row, kept * row, patch_);
    copy_patch(images_.from(line / tiles_.down * y_.in * x_.in, 0), channels_, y_, x_, top + kept, 4 - kept,
               4 * tiles_.across, patch_ + kept * row);
    held_ = line;
  }

  Source images_;
  int channels_;
  const CorrelationAxis& y_;
  const CorrelationAxis& x_;
  const Tiles& tiles_;
  float* patch_;
  int64_t& held_;
};

BERTH_KERNEL Square<> from_channel(Square<> square, int64_t channel) {
  square.move(channel);
  return square;
}

// The distance between the 36 matrices. An odd number of cache lines keeps them out of each other's cache sets.
int64_t point_step(int64_t size) { return (divide_up(size, 16) | 1) * 16; }

// Fills [point, tile, channel] for `count` tiles from `first` on.
void spread_input_tiles(TileReader<6>& reader, int channels, int64_t first, int64_t count, float* to, int64_t pitch,
                        int64_t step) {
  for (int64_t i = 0; i < count; ++i, to += pitch) {
    const Square<> pixels = reader.pixels(first + i);
    for (int channel = 0; channel < channels; channel += kLanes) {
      transform<6, 6, spread_inputs>(from_channel(pixels, channel), points(to + channel, step));
    }
  }
}

template <DType kDType>
BERTH_KERNEL void gather_in_place(Square<> from, Square<kDType> to, bool accumulate) {
  accumulate ? transform<6, 4, gather_outputs, true>(from, to) : transform<6, 4, gather_outputs>(from, to);
}

// Writes the pixels of one tile that lie in the image, in the channels of `p`, of which the tile is a row. `bias` is
// optional, and padded to whole packets.
void write_tile(const Correlation& c, const Tiles& tiles, int64_t tile, const PointProducts& p, int64_t row,
                const float* bias) {
  const int64_t line = tile / tiles.across;
  const int64_t left = (tile - line * tiles.across) * 4;
  const int64_t rows = std::min<int64_t>(tiles.height - line % tiles.down * 4, 4);
  const int64_t cols = std::min<int64_t>(tiles.width - left, 4);
  const int64_t pitch = c.out.pitch;
  const int64_t row_step = tiles.width * pitch;
  const bool is_plain = rows == 4 && cols == 4 && bias == nullptr;
  const int64_t corner = (tiles.first_pixel(line) + left) * pitch;
  for (int64_t channel = p.first_col; channel < p.end_col; channel += kLanes) {
    const Square<> from = points(p.tiles + channel * p.max_rows + row * kLanes, p.tile_step);
    const Buffer to = advance(c.out.buffer, corner + channel);
    const int64_t count = c.out_channels - channel;
    if (is_plain && count >= kLanes && to.dtype == DType::kFloat32) {
      gather_in_place(from, Square<>{to.data, row_step, pitch}, c.accumulate);
    } else if (is_plain && count >= kLanes && to.dtype == DType::kBFloat16) {
      gather_in_place(from, Square<DType::kBFloat16>{to.data, row_step, pitch}, c.accumulate);
    } else {
      Packet pixels[4][4];
      transform<6, 4, gather_outputs>(from, Square<>{pixels, int64_t{4} * kLanes, kLanes});
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < cols; ++j) {
          const int64_t at = i * row_step + j * pitch;
          const Packet value = bias != nullptr ? pixels[i][j] + load<Packet>(bias, channel) : pixels[i][j];
          store_up_to(to, at, c.accumulate ? value + load_up_to(to, at, count) : value, count);
        }
      }
    }
  }
}

// Fills `weights` as PointProducts reads them. `packed` is scratch memory.
void spread_all_weights(const Correlation& c, float* packed, float* weights, int64_t step) {
  const Panels taps = c.panels(c.y.phases[0], c.x.phases[0]);
  const int64_t depth = c.in_channels;
  parallel_for(taps.count(), [&](int64_t panel, int /*thread*/) {
    c.pack_weights(0, c.y.phases[0], c.x.phases[0], panel, packed);
    const int64_t first_col = taps.first_col(panel);
    const int64_t width = taps.width(panel);
    float* from = packed + taps.offset(panel);
    for (int64_t row = 0; row < depth; ++row) {
      for (int64_t col = first_col; col < first_col + width; col += kLanes, from += kLanes) {
        const int64_t start = col - col % kPointPanelCols;
        const int64_t at =
            start * depth + row * std::min(kPointPanelCols, whole_packets(taps.cols) - start) + col - start;
        transform<3, 6, spread_weights>(Square<>{from, 3 * depth * width, depth * width}, points(weights + at, step));
      }
    }
  });
}

// A task takes a band of tiles, and one of `parts` shares of the panels. It multiplies `block` tiles at a time.
struct WinogradTasks {
  WinogradTasks(const Tiles& tiles, int64_t cols, bool in_whole_lines)
      : panels(divide_up(cols, kPointPanelCols)), unit(in_whole_lines ? tiles.across : 1), units(tiles.count / unit) {
    // Enough tiles to repay one pass over the transformed weights, and few enough to stay in the second-level cache.
    constexpr int64_t kMaxBlock = 28;
    bands = divide_up(units, std::max<int64_t>(kMaxBlock / unit, 1));
    bands = std::min(round_up(bands, num_threads()), std::max(bands, tiles.lines));
    // Threads that share a band each read all of its pixels, mostly from another core's cache. So only spare ones do.
    parts = std::clamp<int64_t>(num_threads() / bands, 1, panels);
    const int64_t most = divide_up(units, bands) * unit;
    block = divide_up(most, divide_up(most, kMaxBlock));
  }

  int64_t first_tile(int64_t band) const { return band * units / bands * unit; }
  int64_t first_col(int64_t part) const { return part * panels / parts * kPointPanelCols; }

  int64_t panels;
  int64_t unit;  // Bands are cut at multiples of this many tiles.
  int64_t units;
  int64_t bands;
  int64_t parts;
  int64_t block;
};

// Gives the epilogue the pixels of the tiles from `first` to `end`, in the columns of `own`.
void finish_tiles(const Epilogue& epilogue, const Tiles& tiles, int64_t first, int64_t end, const Region& own) {
  for (int64_t line = first / tiles.across; line < tiles.line_from(end); ++line) {
    const Region whole = tiles.pixels(line, line + 1, own.col, own.cols);
    const int64_t left = 4 * std::max<int64_t>(first - line * tiles.across, 0);
    const int64_t width = std::min(4 * (end - line * tiles.across), tiles.width) - left;
    const bool is_whole = width == tiles.width;
    for (int64_t done = 0; done < whole.rows; done += is_whole ? whole.rows : tiles.width) {
      epilogue.take(line, {whole.row + done + left, is_whole ? whole.rows : width, own.col, own.cols});
    }
  }
}

}  // namespace

bool winograd_pays(const ConvShape& shape) {
  const auto fits = [](const ConvAxis& axis) { return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1; };
  const int64_t tiles = Tiles(shape.batch, shape.y.out, shape.x.out).count;
  return fits(shape.y) && fits(shape.x) && shape.groups == 1 && std::min(shape.in_channels, shape.out_channels) >= 16 &&
         tiles >= 16 && tiles * 8 <= int64_t{shape.batch} * shape.y.out * shape.x.out;
}

void correlate_winograd(const Correlation& c, Scratch& scratch) {
  const Tiles tiles(c.batch, c.y.out, c.x.out);
  const int64_t out_pitch = whole_packets(c.out_channels);
  Epilogue* const epilogue = c.fusion.epilogue;
  const WinogradTasks tasks(tiles, out_pitch, epilogue != nullptr && epilogue->needs_whole_bands());
  const int64_t weight_step = point_step(c.in_channels * out_pitch);
  const int64_t tile_step = point_step(tasks.block * std::max(whole_packets(c.in_channels), out_pitch));

  auto* packed = scratch.take<float>(c.fusion.must_pack() ? c.panels(c.y.phases[0], c.x.phases[0]).size() : 0);
  auto* weights = c.fusion.take_packed(kPoints * weight_step, scratch);
  auto* bias = scratch.take<float>(out_pitch);
  const auto transformed = scratch.take_per_thread<float>((kPoints + 1) * tile_step);
  const auto patches = scratch.take_per_thread<float>(TileReader<6>::patch_size(tiles, c.in_channels));
  const auto held = scratch.take_per_thread<int64_t>(1);
  if (epilogue != nullptr) epilogue->reserve(tiles.lines, scratch);
  if (scratch.measuring()) return;

  for (int thread = 0; thread < num_threads(); ++thread) *held[thread] = TileReader<6>::kNoLine;
  if (c.bias != nullptr) std::fill(std::copy_n(c.bias, c.out_channels, bias), bias + out_pitch, 0.0F);
  if (c.fusion.must_pack()) spread_all_weights(c, packed, weights, weight_step);

  parallel_for(tasks.bands * tasks.parts, [&](int64_t task, int thread) {
    TileReader<6> reader(c.source(), c.in_channels, c.y, c.x, tiles, patches[thread], *held[thread]);
    const int64_t begin = tasks.first_tile(task / tasks.parts);
    const int64_t end = tasks.first_tile(task / tasks.parts + 1);
    PointProducts p{.points = kPoints,
                    .max_rows = tasks.block,
                    .depth = c.in_channels,
                    .tiles = transformed[thread],
                    .tile_step = tile_step,
                    .weights = weights,
                    .weight_step = weight_step,
                    .first_col = tasks.first_col(task % tasks.parts),
                    .end_col = std::min(tasks.first_col(task % tasks.parts + 1), out_pitch)};
    const Region own{.col = p.first_col, .cols = std::min<int64_t>(p.end_col, c.out_channels) - p.first_col};
    for (int64_t first = begin; first < end; first += tasks.block) {
      p.rows = std::min(tasks.block, end - first);
      for (int64_t row = 0; row < p.rows; ++row) {
        const Square<> pixels = reader.pixels_in_place(first + row);
        for (int64_t channel = 0; channel < c.in_channels; channel += kLanes) {
          transform<6, 6, spread_inputs>(from_channel(pixels, channel),
                                         points(p.tiles + tile_step + channel * p.max_rows + row * kLanes, tile_step));
        }
      }

      Prefetcher prefetcher(kPoints * p.rows * p.depth * (p.end_col - p.first_col));
      const Region written = tiles.pixels(tiles.line_from(first), tiles.line_from(first + p.rows), own.col, own.cols);
      prefetcher.add(c.out, written);
      // With one band for each thread, the next lines are another core's.
      if (tasks.bands > num_threads() || first + p.rows < end) {
        reader.prefetch(first + p.rows, first + p.rows + tasks.block, prefetcher);
      }
      if (epilogue != nullptr) epilogue->prefetch(written, prefetcher);
      multiply_points(p, prefetcher);
      for (int64_t row = 0; row < p.rows; ++row)
        write_tile(c, tiles, first + row, p, row, c.bias != nullptr ? bias : nullptr);
    }
    if (epilogue != nullptr) finish_tiles(*epilogue, tiles, begin, end, own);
  });
}

void weight_gradient_winograd(const ConvWeightGradient& kernel, const ComputedOperands& computed, Scratch& scratch) {
  const ConvShape& shape = kernel.shape;
  const auto y = CorrelationAxis::forward(shape.y);
  const auto x = CorrelationAxis::forward(shape.x);
  const Tiles tiles(shape.batch, y.out, x.out);
  const int64_t block = divide_up(tiles.count, round_up(divide_up(tiles.count, 64), 2));

  const GradientShares shares(kernel, 96, divide_up(tiles.count, block), scratch);
  const int64_t in_pitch = whole_packets(shares.block());
  const int64_t in_step = point_step(block * in_pitch);
  const int64_t dy_step = point_step(block * shares.pitch());
  const int64_t sum_step = point_step(shares.block() * shares.pitch());
  auto* in_rows = scratch.take<int64_t>(shares.block());
  auto* sum_rows = scratch.take<int64_t>(shares.block());
  const auto inputs = scratch.take_per_thread<float>(kPoints * in_step);
  const auto gradients = scratch.take_per_thread<float>(kPoints * dy_step);
  const auto sums = scratch.take_per_thread<float>(kPoints * sum_step);
  const auto x_patches = scratch.take_per_thread<float>(TileReader<6>::patch_size(tiles, shares.block()));
  const auto dy_patches = scratch.take_per_thread<float>(TileReader<4>::patch_size(tiles, shape.out_channels));
  if (scratch.measuring()) return;

  const CorrelationAxis dy_rows{.in = y.out};
  const CorrelationAxis dy_cols{.in = x.out};
  fill_multiples(in_rows, shares.block(), 1);
  fill_multiples(sum_rows, shares.block(), shares.pitch());
  parallel_for(shares.count(), [&](int64_t task, int thread) {
    const auto share = shares[task];
    int64_t held[] = {TileReader<6>::kNoLine, TileReader<4>::kNoLine};
    TileReader<6> images(Source{Words::of(kernel.x), computed.x}.from(0, share.first_channel), share.channels, y, x,
                         tiles, x_patches[thread], held[0]);
    TileReader<4> dy({Words::of(kernel.dy), computed.dy}, shape.out_channels, dy_rows, dy_cols, tiles,
                     dy_patches[thread], held[1]);
    for (int64_t piece = share.first_piece; piece < share.end_piece; ++piece) {
      const int64_t first = piece * block;
      const Panels panels{std::min(block, tiles.count - first), shares.pitch()};
      spread_input_tiles(images, share.channels, first, panels.depth, inputs[thread], in_pitch, in_step);
      for (int64_t i = 0; i < panels.depth; ++i) {
        const Square<> pixels = dy.pixels(first + i);
        for (int64_t panel = 0, channel = 0, count = panels.count(); panel < count; ++panel) {
          const int64_t end = panels.first_col(panel + 1);
          float* to = gradients[thread] + channel * panels.depth + i * (end - channel);
          for (; channel < end; channel += kLanes, to += kLanes) {
            transform<4, 6, spread_outputs>(from_channel(pixels, channel), points(to, dy_step));
          }
        }
      }
      Prefetcher prefetcher(int64_t{kPoints} * share.channels * panels.size());
      images.prefetch(first + block, first + 2 * block, prefetcher);
      dy.prefetch(first + block, first + 2 * block, prefetcher);
      for (int point = 0; point < kPoints; ++point) {
        multiply({.rows = share.channels,
                  .left = inputs[thread] + point * in_step,
                  .left_rows = in_rows,
                  .left_step = in_pitch,
                  .run_length = panels.depth,
                  .right = gradients[thread] + point * dy_step,
                  .panels = panels,
                  .out = {sums[thread] + point * sum_step},
                  .out_rows = sum_rows,
                  .accumulate = piece > share.first_piece,
                  .prefetcher = &prefetcher});
      }
    }
    const int64_t size = share.channels * shares.pitch();
    for (int64_t i = 0; i < size; i += kLanes) {
      transform<6, 3, gather_weights>(points(sums[thread] + i, sum_step), Square<>{share.sums + i, 3 * size, size});
    }
  });
  shares.finish();
}

}  // namespace berth::kernels::cpu

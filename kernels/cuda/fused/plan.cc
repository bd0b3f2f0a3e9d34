#include "kernels/cuda/fused/plan.h"

#include <algorithm>
#include <array>
#include <span>

#include "host/divide_up.h"
#include "kernels/shared/fused_conv.h"

namespace berth::kernels::cuda {
namespace {

// These keep every index within 32 bits.
constexpr int64_t kMaxPixels = int64_t{1} << 30;
constexpr int kMaxDenseChannels = 512;

// Layers up to these sizes are fused. `pixels` counts those of the whole batch's result.
struct Limit {
  int kernel;
  int in_channels;
  int out_channels;
  int64_t pixels = kMaxPixels;
};

// Drawn from the times of YOLOv8n's layers on an H100, at batches of 16 and 64. A narrow layer waits for memory, so
// fusing always wins. On a wider one the libraries multiply faster, which outweighs their extra kernels unless the
// layer has few pixels.
constexpr Limit kForwardLimits[] = {{1, 192, 80}, {1, 128, 128},       {1, 256, 128, 32768}, {1, 256, 256, 8192},
                                    {3, 80, 80},  {3, 64, 128, 32768}, {3, 128, 128, 8192}};
constexpr Limit kBackwardLimits[] = {{1, 256, 128},       {1, 384, 128, 32768}, {1, 256, 256, 8192},
                                     {3, 64, 64},         {3, 80, 80, 131072},  {3, 64, 128, 32768},
                                     {3, 128, 80, 32768}, {3, 128, 128, 8192},  {3, 256, 80, 8192}};

int64_t pixels_of(const ConvShape& shape, int ConvAxis::*side) {
  return int64_t{shape.batch} * (shape.y.*side) * (shape.x.*side);
}

bool suits(const FusedVariant& variant, const ConvShape& shape) {
  const auto usual = [&](const ConvAxis& axis) {
    return axis.kernel == variant.kernel && axis.stride == variant.stride && axis.padding == variant.kernel / 2 &&
           axis.dilation == 1;
  };
  return variant.kind == fused_kind(shape) && usual(shape.y) && usual(shape.x);
}

int whole(int64_t count, int64_t size) { return static_cast<int>(divide_up(count, size)); }

void lay_out_stages(const FusedVariant& variant, FusedGrid& grid) {
  const int x_tile_pixels = variant.tile_height() * kTileWidth * variant.stride * variant.stride;
  grid.window_bytes = variant.window_height() * variant.window_width() * padded_row_bytes(grid.depth);
  grid.stage_bytes = variant.is_backward()
                         ? 2 * (grid.window_bytes + x_tile_pixels * padded_row_bytes(variant.block_channels()))
                         : grid.window_bytes;
}

// These three fill in a block's threads, channels and stages. They return false if the variant cannot take the layer.

bool lay_out_dense(const FusedVariant& variant, const ConvShape& shape, FusedGrid& grid) {
  const bool backward = variant.is_backward();
  const int channels = variant.block_channels();
  const int taps = variant.kernel * variant.kernel;
  grid.depth = whole(backward ? shape.out_channels : shape.in_channels, kMmaDepth) * kMmaDepth;
  grid.channel_blocks = whole(backward ? shape.in_channels : shape.out_channels, channels);
  const int groups = backward ? whole(grid.depth, int64_t{variant.dy_tiles} * kMmaRows) : 0;
  grid.threads = variant.threads(groups);
  grid.weight_bytes =
      backward ? grid.depth * padded_row_bytes(taps * channels) : channels * padded_row_bytes(taps * grid.depth);
  lay_out_stages(variant, grid);
  // Each channel block transforms the whole window again, which forward is most of the work.
  return groups <= variant.max_groups && variant.dy_tiles * kMmaRows <= grid.depth &&
         grid.channel_blocks <= (backward ? 16 : 2);
}

bool lay_out_depthwise(const FusedVariant& variant, const ConvShape& shape, FusedGrid& grid) {
  grid.depth = variant.block_channels();
  grid.channel_blocks = whole(shape.out_channels, grid.depth);
  grid.threads = variant.threads(variant.max_groups);
  grid.weight_bytes = variant.kernel * variant.kernel * grid.depth * int{sizeof(float)};
  lay_out_stages(variant, grid);
  return grid.channel_blocks <= FusedGrid::kMaxChannelBlocks;
}

bool lay_out_stem(const FusedVariant& variant, const ConvShape& shape, FusedGrid& grid) {
  const int channels = variant.block_channels();
  grid.depth = variant.stem_depth();
  grid.channel_blocks = whole(shape.out_channels, channels);
  grid.threads = variant.threads(variant.max_groups);
  grid.stage_bytes = variant.window_height() * variant.window_width() * kStemPixelBytes;
  if (variant.is_backward()) {
    grid.window_bytes = variant.tile_height() * kTileWidth * padded_row_bytes(channels);
    grid.stage_bytes += 2 * grid.window_bytes;
  } else {
    grid.weight_bytes = channels * padded_row_bytes(variant.kernel * grid.depth);
  }
  // Each channel block gathers the whole window again.
  return grid.channel_blocks <= 4;
}

// Fills in all that depends on the channels alone.
std::optional<FusedGrid> lay_out_block(const FusedVariant& variant, const ConvShape& shape, const Card& card) {
  // Indexed by FusedKind.
  constexpr std::array kLayOut{lay_out_dense, lay_out_depthwise, lay_out_stem};
  FusedGrid grid;
  if (!kLayOut[static_cast<size_t>(variant.kind)](variant, shape, grid)) return std::nullopt;

  // A kernel's end reuses the start of shared memory: in finish_sums(), or for the sums of a stem's groups.
  const int channels = variant.block_channels();
  const int reused_floats =
      std::max({8 * grid.threads, 2 * kPixelWarps * channels,
                variant.is_stem() ? variant.max_groups * channels * variant.kernel * grid.depth : 0});
  const int tile_bytes = grid.weight_bytes + kStages * grid.stage_bytes;
  grid.pivots = std::max(tile_bytes, reused_floats * int{sizeof(float)});
  grid.shared_bytes = grid.pivots + (variant.is_backward() ? 0 : channels * int{sizeof(float)});
  return grid.shared_bytes <= card.block_shared_bytes ? std::optional(grid) : std::nullopt;
}

int blocks_at_once(const FusedVariant& variant, const FusedGrid& grid, const Card& card) {
  constexpr int kReservedBytes = 1024;  // CUDA's own, in each block.
  return card.multiprocessors * std::clamp(card.multiprocessor_shared_bytes / (grid.shared_bytes + kReservedBytes), 1,
                                           variant.resident_blocks);
}

void lay_out_tiles(const FusedVariant& variant, const ConvShape& shape, const Card& card, FusedGrid& grid) {
  const bool folded = variant.kernel == 1;
  const auto frame = [&](int ConvAxis::*side) {
    const auto pixels = static_cast<int>(pixels_of(shape, side));
    return folded ? Frame{whole(pixels, kTileWidth), kTileWidth, pixels} : Frame{shape.y.*side, shape.x.*side, pixels};
  };
  grid.x = frame(&ConvAxis::in);
  grid.y = frame(&ConvAxis::out);
  grid.tiles_across = whole(grid.y.width, kTileWidth);
  grid.tiles_in_image = grid.tiles_across * whole(grid.y.height, variant.tile_height());
  grid.tiles = grid.tiles_in_image * (folded ? 1 : shape.batch);
  // All blocks run at once, and there are no more of them than it takes to end as soon.
  const int tiles_each = whole(grid.tiles, std::max(blocks_at_once(variant, grid, card) / grid.channel_blocks, 1));
  grid.blocks = whole(grid.tiles, tiles_each);
  grid.scratch_bytes = sizeof(float) * grid.channel_blocks * grid.blocks * record_floats(variant.block_channels());
}

std::span<const FusedVariant> variants_of(FusedPass pass) {
  if (pass == FusedPass::kForward) return kForwardVariants;
  return kBackwardVariants;
}

}  // namespace

FusedKind fused_kind(const ConvShape& shape) {
  if (shape.groups == 1) {
    return shape.in_channels == kStemColours && shape.y.stride == 2 ? FusedKind::kStem : FusedKind::kDense;
  }
  const bool is_depthwise = shape.groups == shape.in_channels && shape.groups == shape.out_channels;
  return is_depthwise ? FusedKind::kDepthwise : FusedKind::kDense;
}

std::optional<FusedGrid> plan_fused(FusedPass pass, const ConvShape& shape, const Card& card) {
  const FusedKind kind = fused_kind(shape);
  const auto in_vectors = [kind](int channels) {
    return channels % kFusedChannels == 0 && (kind == FusedKind::kDepthwise || channels <= kMaxDenseChannels);
  };
  if ((shape.groups != 1 && kind != FusedKind::kDepthwise) || !in_vectors(shape.out_channels) ||
      (kind != FusedKind::kStem && !in_vectors(shape.in_channels)) || pixels_of(shape, &ConvAxis::in) > kMaxPixels) {
    return std::nullopt;
  }

  // A block's products, padding included, and the window's transformation, which costs about as much as 32 channels.
  const std::span variants = variants_of(pass);
  const auto cost = [&](const FusedGrid& grid) {
    return grid.channel_blocks * (variants[grid.variant].block_channels() + 32);
  };
  std::optional<FusedGrid> best;
  for (int index = 0; index < std::ssize(variants); ++index) {
    std::optional<FusedGrid> grid;
    if (suits(variants[index], shape)) grid = lay_out_block(variants[index], shape, card);
    if (!grid) continue;
    grid->variant = index;
    if (!best || cost(*grid) < cost(*best)) best = grid;
  }
  if (best) lay_out_tiles(variants[best->variant], shape, card, *best);
  return best;
}

bool is_worth_fusing(FusedPass pass, const ConvShape& shape, const Card& card, const FusedGrid& grid) {
  // Tiles that are half empty waste the card's time, unless it has room for all of them at once.
  const FusedVariant& variant = variants_of(pass)[grid.variant];
  const int64_t covered = int64_t{grid.tiles} * variant.tile_height() * kTileWidth;
  const bool has_room = int64_t{grid.tiles} * grid.channel_blocks <= blocks_at_once(variant, grid, card);
  // The empty part of a depthwise tile costs no tensor core's time, so more of it may be empty.
  const int64_t least_percent = variant.kind == FusedKind::kDepthwise ? 30 : 60;
  if (!has_room && int64_t{100} * grid.y.pixels < least_percent * covered) return false;
  // These wait for memory whatever their size.
  if (variant.kind != FusedKind::kDense) return true;

  const auto allows = [&](const Limit& limit) {
    return limit.kernel == variant.kernel && shape.in_channels <= limit.in_channels &&
           shape.out_channels <= limit.out_channels && grid.y.pixels <= limit.pixels;
  };
  return pass == FusedPass::kForward ? std::ranges::any_of(kForwardLimits, allows)
                                     : std::ranges::any_of(kBackwardLimits, allows);
}

}  // namespace berth::kernels::cuda

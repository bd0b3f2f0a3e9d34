#include "compose.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "vectorized.h"

namespace berth::detect {
namespace {

static_assert(std::endian::native == std::endian::little, "Pixels are unpacked from words");

// Along one axis, output i lies between the canvas's pixels first[i] and first[i] + 1.
struct Taps {
  Taps(AxisMap map, int side) : first(side), fraction(side) {
    for (int i = 0; i < side; ++i) {
      const float position = (i + 0.5F - map.shift) / map.scale - 0.5F;
      first[i] = static_cast<int>(std::floor(position));
      fraction[i] = position - first[i];
    }
  }

  std::vector<int> first;
  std::vector<float> fraction;
};

// Fills `line` with row y of the canvas, from column x0 on.
void read_line(std::span<const Tile> tiles, int x0, int y, std::vector<uint8_t>& line) {
  std::memset(line.data(), kPaddingGrey, line.size());
  for (const Tile& tile : tiles) {
    const int begin = std::max(tile.x0, x0);
    const int end = std::min(tile.x1, x0 + static_cast<int>(line.size() / 3));
    if (y < tile.y0 || y >= tile.y1 || begin >= end) continue;
    std::memcpy(&line[(begin - x0) * 3], tile.image->at(begin - tile.origin_x, y - tile.origin_y), (end - begin) * 3UL);
  }
}

BERTH_VECTORIZED void blend_lines(const uint8_t* upper, const uint8_t* lower, uint8_t fraction, size_t count,
                                  uint8_t* __restrict out) {
  const uint16_t rest = 256 - fraction;
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<uint16_t>(upper[i] * rest + lower[i] * fraction + 128) >> 8;
}

// By value, and in the form of the hardware's own instructions, which std::min and std::max are not.
inline float least(float a, float b) { return a < b ? a : b; }
inline float greatest(float a, float b) { return a > b ? a : b; }

// Takes the words that start at each output's left and right source pixel, and leaves the output's RGB in `left`.
BERTH_VECTORIZED void shade(uint32_t* __restrict left, const uint32_t* __restrict right,
                            const float* __restrict fraction, ColourChange colour, int count) {
  constexpr float kTiny = 1e-6F;  // Keeps black and greys from dividing by zero.
  const float turn = 6 * (colour.hue_turn - std::floor(colour.hue_turn));
  for (int x = 0; x < count; ++x) {
    const auto channel = [&](int shift) {
      const int from = static_cast<int>(left[x] >> shift & 255);
      const int to = static_cast<int>(right[x] >> shift & 255);
      return static_cast<float>(from) + static_cast<float>(to - from) * fraction[x];
    };
    const float r = channel(0);
    const float g = channel(8);
    const float b = channel(16);
    const float value = greatest(r, greatest(g, b));
    const float chroma = value - least(r, least(g, b));

    // In sixths of a turn, with red at 0, green at 2 and blue at 4.
    const float centre = value == r ? 0.0F : (value == g ? 2.0F : 4.0F);
    const float lean = value == r ? g - b : (value == g ? b - r : r - g);
    float hue = centre + lean / (chroma + kTiny) + turn;
    hue += hue < 0 ? 6.0F : 0.0F;
    hue -= hue >= 6 ? 6.0F : 0.0F;

    const float new_value = least(value * colour.value_gain, 255);
    const float new_chroma = new_value * least(chroma * colour.saturation_gain / (value + kTiny), 1);
    const auto level = [&](float fade) { return round_to_byte(new_value - new_chroma * least(greatest(fade, 0), 1)); };
    left[x] = level(2 - std::abs(hue - 3)) | level(std::abs(hue - 2) - 1) << 8 | level(std::abs(hue - 4) - 1) << 16;
  }
}

}  // namespace

void compose(std::span<const Tile> tiles, AxisMap x_map, AxisMap y_map, const ColourChange& colour, int side,
             uint8_t* out) {
  const Taps rows(y_map, side);
  const Taps columns(x_map, side);
  // The last word read starts at the pixel after the last tap, and reaches into the one after that.
  const int x0 = std::min(columns.first.front(), columns.first.back());
  const size_t line_bytes = 3UL * (std::abs(columns.first.back() - columns.first.front()) + 3);
  std::vector<uint8_t> upper(line_bytes);
  std::vector<uint8_t> lower(line_bytes);
  std::vector<uint8_t> blended(line_bytes);
  std::vector<uint32_t> words(2UL * side);
  std::vector<int> offsets = columns.first;
  for (int& offset : offsets) offset = (offset - x0) * 3;

  const uint8_t* const line = blended.data();
  const int* const offset = offsets.data();
  uint32_t* const left = words.data();
  uint32_t* const right = left + side;
  for (int y = 0; y < side; ++y, out += side * 3) {
    const int row = rows.first[y];
    if (y > 0 && row == rows.first[y - 1] + 1) {
      upper.swap(lower);
      read_line(tiles, x0, row + 1, lower);
    } else if (y == 0 || row != rows.first[y - 1]) {
      read_line(tiles, x0, row, upper);
      read_line(tiles, x0, row + 1, lower);
    }
    blend_lines(upper.data(), lower.data(), std::min(255, round_to_byte(rows.fraction[y] * 256)), line_bytes,
                blended.data());
    for (int x = 0; x < side; ++x) {
      const uint8_t* pair = line + offset[x];
      std::memcpy(left + x, pair, 4);
      std::memcpy(right + x, pair + 3, 4);
    }
    shade(left, right, columns.fraction.data(), colour, side);
    for (int x = 0; x < side - 1; ++x) std::memcpy(out + x * 3, left + x, 4);
    std::memcpy(out + (side - 1) * 3, left + side - 1, 3);
  }
}

}  // namespace berth::detect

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

struct Range {
  int begin = 0;
  int end = 0;
};

BERTH_VECTORIZED void blend_bytes(const uint8_t* upper, const uint8_t* lower, uint8_t fraction, int count,
                                  uint8_t* __restrict out) {
  const uint16_t rest = 256 - fraction;
  for (int i = 0; i < count; ++i) out[i] = static_cast<uint16_t>(upper[i] * rest + lower[i] * fraction + 128) >> 8;
}

// Some columns of the canvas, at a height between two of its rows.
class Line {
 public:
  Line(std::span<const Tile> tiles, Range columns)
      : tiles_(tiles),
        cuts_{columns.begin, columns.end},
        grey_(3UL * (columns.end - columns.begin), kPaddingGrey),
        bytes_(grey_.size()) {
    for (const Tile& tile : tiles) {
      for (const int x : {tile.x0, tile.x1}) cuts_.push_back(std::clamp(x, columns.begin, columns.end));
    }
    std::sort(cuts_.begin(), cuts_.end());
    cuts_.erase(std::unique(cuts_.begin(), cuts_.end()), cuts_.end());
  }

  const uint8_t* bytes() const { return bytes_.data(); }

  // Returns the columns outside which the line is all grey.
  Range move_to(int y, float fraction) {
    Range covered;
    for (size_t i = 0; i + 1 < cuts_.size(); ++i) {
      const uint8_t* upper = run_at(cuts_[i], y);
      const uint8_t* lower = run_at(cuts_[i], y + 1);
      blend_bytes(upper, lower, std::min(255, round_to_byte(fraction * 256)), 3 * (cuts_[i + 1] - cuts_[i]),
                  &bytes_[3UL * (cuts_[i] - cuts_[0])]);
      if (upper == grey_.data() && lower == grey_.data()) continue;
      covered = {covered.begin == covered.end ? cuts_[i] : covered.begin, cuts_[i + 1]};
    }
    return covered;
  }

 private:
  const uint8_t* run_at(int x, int y) const {
    for (const Tile& tile : tiles_) {
      if (x >= tile.x0 && x < tile.x1 && y >= tile.y0 && y < tile.y1) {
        return tile.image->at(x - tile.origin_x, y - tile.origin_y);
      }
    }
    return grey_.data();
  }

  std::span<const Tile> tiles_;
  std::vector<int> cuts_;  // Between two of these, any row is one run of one tile, or grey.
  std::vector<uint8_t> grey_;
  std::vector<uint8_t> bytes_;
};

// The outputs that read any of the canvas's `columns`.
Range outputs_of(Range columns, const Taps& taps) {
  if (columns.begin == columns.end) return {};
  const auto& first = taps.first;
  const auto leading = [&](const auto& holds) {
    return static_cast<int>(std::partition_point(first.begin(), first.end(), holds) - first.begin());
  };
  if (first.front() <= first.back()) {
    return {leading([&](int x) { return x + 1 < columns.begin; }), leading([&](int x) { return x < columns.end; })};
  }
  return {leading([&](int x) { return x >= columns.end; }), leading([&](int x) { return x + 1 >= columns.begin; })};
}

// By value, since std::min and std::max choose between addresses, which vectorises badly.
inline float least(float a, float b) { return a < b ? a : b; }
inline float greatest(float a, float b) { return a > b ? a : b; }

// Each output has two words in `pairs`, whose first six bytes are its two source pixels. It becomes one word of RGB.
BERTH_VECTORIZED void shade(const uint32_t* pairs, const float* fraction, ColourChange colour, int count,
                            uint32_t* __restrict out) {
  constexpr float kTiny = 1e-6F;  // Keeps black from dividing by zero.
  const float turn = 6 * (colour.hue_turn - std::floor(colour.hue_turn));
  const float saturation_loss = 1 / (colour.saturation_gain + kTiny);
  for (int x = 0; x < count; ++x) {
    const uint32_t low = pairs[2 * x];
    const uint32_t high = pairs[2 * x + 1];
    const auto between = [&](int left, int right) {
      return static_cast<float>(left) + static_cast<float>(right - left) * fraction[x];
    };
    const float r = between(low & 255, low >> 24);
    const float g = between(low >> 8 & 255, high & 255);
    const float b = between(low >> 16 & 255, high >> 8 & 255);
    const float value = greatest(r, greatest(g, b));
    const float chroma = value - least(r, least(g, b));

    // The hue is kept times the chroma, which saves dividing by it. A turn is six chromas, and 0 is cyan, so that red
    // is at three chromas, green at five and blue at one.
    float hue = value == r ? 3 * chroma + (g - b) : (value == g ? 5 * chroma + (b - r) : chroma + (r - g));
    hue += turn * chroma;
    hue -= hue >= 6 * chroma ? 6 * chroma : 0.0F;

    // A channel has the full value within one chroma of its own hue, and has lost the whole chroma by two.
    const float new_value = least(value * colour.value_gain, 255);
    const float chroma_gain = new_value / (greatest(value * saturation_loss, chroma) + kTiny);
    const auto level = [&](float loss) {
      return round_to_byte(new_value - chroma_gain * least(greatest(loss, 0), chroma));
    };
    out[x] = level(std::abs(hue - 3 * chroma) - chroma) | level(2 * chroma - std::abs(hue - 2 * chroma)) << 8 |
             level(2 * chroma - std::abs(hue - 4 * chroma)) << 16;
  }
}

void gather_pairs(const uint8_t* line, const int* offsets, int count, uint32_t* pairs) {
#pragma GCC unroll 4
  for (int x = 0; x < count; ++x) std::memcpy(pairs + 2 * x, line + offsets[x], 8);
}

void pack_pixels(const uint32_t* words, int count, uint8_t* out) {
#pragma GCC unroll 4
  for (int x = 0; x < count - 1; ++x) std::memcpy(out + 3 * x, words + x, 4);
  if (count > 0) std::memcpy(out + 3 * (count - 1), words + count - 1, 3);
}

}  // namespace

void compose(std::span<const Tile> tiles, AxisMap x_map, AxisMap y_map, const ColourChange& colour, int side,
             uint8_t* out) {
  const Taps rows(y_map, side);
  const Taps columns(x_map, side);
  const auto [leftmost, rightmost] = std::minmax(columns.first.front(), columns.first.back());
  Line line(tiles, {leftmost, rightmost + 3});  // A pair's eight bytes reach into a third pixel.
  std::vector<int> offsets = columns.first;
  for (int& offset : offsets) offset = 3 * (offset - leftmost);
  std::vector<uint32_t> pairs(2UL * side);
  std::vector<uint32_t> words(side);
  const uint8_t grey = round_to_byte(least(kPaddingGrey * colour.value_gain, 255));

  for (int y = 0; y < side; ++y, out += 3 * side) {
    const auto [begin, end] = outputs_of(line.move_to(rows.first[y], rows.fraction[y]), columns);
    gather_pairs(line.bytes(), offsets.data() + begin, end - begin, pairs.data());
    shade(pairs.data(), columns.fraction.data() + begin, colour, end - begin, words.data());
    std::fill(out, out + 3 * begin, grey);
    pack_pixels(words.data(), end - begin, out + 3 * begin);
    std::fill(out + 3 * end, out + 3 * side, grey);
  }
}

}  // namespace berth::detect

// Images, and their files. Every function may run on several threads at once.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "berth/detect/box.h"

namespace berth::detect {

// Larger images are refused from their header, before any memory is taken.
inline constexpr int64_t kMaxImagePixels = int64_t{1} << 28;

// The value of every channel where there is no image.
inline constexpr uint8_t kPaddingGrey = 114;

struct ImageSize {
  int width = 0;
  int height = 0;

  int64_t pixels() const { return int64_t{width} * height; }
  Box bounds() const { return {0, 0, static_cast<float>(width), static_cast<float>(height)}; }

  bool operator==(const ImageSize&) const = default;
};

enum class ChannelOrder : uint8_t { kRgb, kBgr };

// Pixels of three bytes each, in memory that the caller owns.
struct ImageView {
  const uint8_t* pixels = nullptr;  // The top left one.
  ImageSize size;
  int64_t stride = 0;  // Bytes from one row to the next, negative if the rows lie bottom-up. Zero means 3 * width.
  ChannelOrder order = ChannelOrder::kRgb;

  const uint8_t* row(int y) const { return pixels + y * (stride != 0 ? stride : int64_t{3} * size.width); }
};

// 8-bit RGB, row after row with no gaps.
class Image {
 public:
  Image() = default;
  // Throws InvalidArgument unless there are 1 to kMaxImagePixels pixels.
  explicit Image(ImageSize size, uint8_t grey = 0);

  ImageSize size() const { return size_; }
  int width() const { return size_.width; }
  int height() const { return size_.height; }
  const std::vector<uint8_t>& bytes() const { return bytes_; }
  const uint8_t* at(int x, int y) const { return bytes_.data() + (int64_t{y} * size_.width + x) * 3; }
  uint8_t* at(int x, int y) { return bytes_.data() + (int64_t{y} * size_.width + x) * 3; }
  ImageView view() const { return {bytes_.data(), size_}; }

  bool operator==(const Image&) const = default;

 private:
  ImageSize size_;
  std::vector<uint8_t> bytes_;
};

// Reads JPEG, PNG, WebP, TIFF or BMP, whatever the file is called, and turns it upright by its EXIF orientation. Alpha
// is dropped. Samples of 10 to 16 bits that use less than half of their range are stretched to fill 8 bits. A cut,
// damaged or foreign file is a FileError.
Image read_image(const std::filesystem::path& path);
// The same, resized. A JPEG is decoded no larger than it needs to be.
Image read_image(const std::filesystem::path& path, ImageSize size);

// Writes a PNG if the name ends in .png, and a JPEG if in .jpg or .jpeg. Replaces a file that is there.
void write_image(const std::filesystem::path& path, const Image& image);

// Averages by area along an axis that shrinks, and interpolates linearly along one that grows.
Image resize(const Image& image, ImageSize size);

// `size`, scaled up or down in proportion until it just fits `bounds`.
ImageSize fit_within(ImageSize size, ImageSize bounds);

// An image scaled from `original` to `scaled`, in the middle of a grey canvas.
struct Letterbox {
  ImageSize original;
  ImageSize scaled;
  ImageSize canvas;

  int left() const { return (canvas.width - scaled.width) / 2; }
  int top() const { return (canvas.height - scaled.height) / 2; }
  Box to_canvas(const Box& box) const;
  Box to_original(const Box& box) const;  // Clipped to the image.
};

// Draws `image` on a new canvas as `placement` says, resizing it unless it already has the scaled size.
Image letterbox(const Image& image, const Letterbox& placement);

}  // namespace berth::detect

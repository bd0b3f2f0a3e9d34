#include "berth/detect/image.h"

#include <fmt/core.h>

#include <cmath>
#include <cstring>
#include <limits>

#include "berth/detect/dataset.h"
#include "berth/host/error.h"
#include "berth/host/thread_pool.h"
#include "detect/image/codecs.h"
#include "detect/image/resize.h"
#include "host/files.h"
#include "host/text.h"

namespace berth::detect {
namespace {

Image upright(DecodedImage decoded) {
  if (decoded.orientation == 1) return std::move(decoded.stored);
  const Image& stored = decoded.stored;
  const int orientation = decoded.orientation;
  const bool from_right = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Image image(decoded.transposed() ? ImageSize{stored.height(), stored.width()} : stored.size());
  for (int y = 0; y < stored.height(); ++y) {
    for (int x = 0; x < stored.width(); ++x) {
      std::memcpy(decoded.transposed() ? image.at(y, x) : image.at(x, y),
                  stored.at(from_right ? stored.width() - 1 - x : x, from_bottom ? stored.height() - 1 - y : y), 3);
    }
  }
  return image;
}

}  // namespace

Image::Image(ImageSize size, uint8_t grey) : size_(size) {
  if (size.width < 1 || size.height < 1 || size.pixels() > kMaxImagePixels) {
    throw InvalidArgument(
        fmt::format("Image: the size is {}x{}, expected 1 to {} pixels", size.width, size.height, kMaxImagePixels));
  }
  bytes_.assign(size.pixels() * 3, grey);
}

Image read_image(const LabelledImage& image) {
  constexpr int kAll = std::numeric_limits<int>::max();
  return upright(decode_image(read_encoded(image), {kAll, kAll}, image.path));
}

Image read_image(const LabelledImage& image, ImageSize size) {
  DecodedImage decoded = decode_image(read_encoded(image), size, image.path);
  if (decoded.transposed()) std::swap(size.width, size.height);
  if (decoded.stored.size() != size) decoded.stored = resize(decoded.stored, size);
  return upright(std::move(decoded));
}

Image read_image(const std::filesystem::path& path) { return read_image(LabelledImage{path}); }

Image read_image(const std::filesystem::path& path, ImageSize size) { return read_image(LabelledImage{path}, size); }

void write_image(const std::filesystem::path& path, const Image& image) {
  const std::string extension = lowercase(path.extension());
  if (extension != ".png" && extension != ".jpg" && extension != ".jpeg") {
    throw InvalidArgument(fmt::format("write_image: the name is {}, expected a .png, .jpg or .jpeg", path.string()));
  }
  std::string bytes;
  try {
    bytes = extension == ".png" ? encode_png(image) : encode_jpeg(image);
  } catch (const Error& error) {
    throw FileError(fmt::format("{}: cannot be encoded: {}", path.string(), error.what()));
  }
  write_file(path, bytes);
}

ImageSize fit_within(ImageSize size, ImageSize bounds) {
  if (std::min({size.width, size.height, bounds.width, bounds.height}) < 1) {
    throw InvalidArgument(fmt::format("fit_within: the sizes are {}x{} and {}x{}, expected positive ones", size.width,
                                      size.height, bounds.width, bounds.height));
  }
  const double scale =
      std::min(static_cast<double>(bounds.width) / size.width, static_cast<double>(bounds.height) / size.height);
  const auto scaled = [&](int length) { return std::max(1, static_cast<int>(std::lround(length * scale))); };
  return {scaled(size.width), scaled(size.height)};
}

Box Letterbox::to_canvas(const Box& box) const {
  const float sx = static_cast<float>(scaled.width) / original.width;
  const float sy = static_cast<float>(scaled.height) / original.height;
  return {box.x0 * sx + left(), box.y0 * sy + top(), box.x1 * sx + left(), box.y1 * sy + top()};
}

Box Letterbox::to_original(const Box& box) const {
  const float sx = static_cast<float>(original.width) / scaled.width;
  const float sy = static_cast<float>(original.height) / scaled.height;
  return Box{(box.x0 - left()) * sx, (box.y0 - top()) * sy, (box.x1 - left()) * sx, (box.y1 - top()) * sy}.clipped_to(
      original.bounds());
}

Image letterbox(const Image& image, const Letterbox& placement) {
  const ImageSize scaled = placement.scaled;
  if (scaled.width > placement.canvas.width || scaled.height > placement.canvas.height) {
    throw InvalidArgument(fmt::format("letterbox: {}x{} does not fit a canvas of {}x{}", scaled.width, scaled.height,
                                      placement.canvas.width, placement.canvas.height));
  }
  if (image.size() != scaled) return letterbox(resize(image, scaled), placement);
  Image canvas(placement.canvas);
  const SerialScope alone;  // As in resize().
  letterbox_into(image.view(), placement, canvas.at(0, 0));
  return canvas;
}

}  // namespace berth::detect

#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "berth/detect/image.h"

namespace berth::detect {

struct DecodedImage {
  Image stored;         // As the file has it, perhaps reduced, and not yet upright.
  ImageSize size;       // The full size, once upright.
  int orientation = 1;  // EXIF's, from 1 to 8.

  bool transposed() const { return orientation >= 5; }
};

// `stored` may be reduced, but not below `needed`, an upright size. `path` is for the FileError.
DecodedImage decode_image(std::string_view bytes, ImageSize needed, const std::filesystem::path& path);

// Whether the first 12 bytes are those of a format that decode_image() takes.
bool starts_like_image(std::string_view start);

// For the decoders. These throw Error, with the bare cause.
ImageSize checked_size(int64_t width, int64_t height);
DecodedImage decode_tiff(std::string_view bytes);

// The one rule for images of more than 8 bits. `samples` are gray or RGB, and scaled to 16 bits. If they span at least
// half of that range, it maps to 0 to 255. Otherwise their own span does, less the darkest and the brightest
// thousandth, so that a dead pixel costs no contrast.
Image to_8_bits(std::span<const uint16_t> samples, ImageSize size, int channels);

std::string encode_jpeg(const Image& image);
std::string encode_png(const Image& image);

}  // namespace berth::detect

#include "detect/image/codecs.h"

// Each of these three needs the one before it.
// clang-format off
#include <cstdio>
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <fmt/core.h>
#include <libexif/exif-data.h>
#include <png.h>
#include <stb_image.h>
#include <webp/decode.h>
#include <webp/demux.h>

#include <bit>
#include <csetjmp>
#include <cstring>
#include <memory>

#include "berth/host/error.h"

namespace berth::detect {
namespace {

constexpr std::string_view kExifPrefix("Exif\0\0", 6);
constexpr const char* kCutShort = "the data ends early";
constexpr int kMaxJpegScans = 500;
constexpr int kJpegQuality = 95;

const uint8_t* as_unsigned(std::string_view bytes) { return reinterpret_cast<const uint8_t*>(bytes.data()); }
std::string_view as_view(const uint8_t* data, size_t size) { return {reinterpret_cast<const char*>(data), size}; }

// libjpeg and libpng report errors by longjmp. This turns one into an Error. The jump skips destructors, so the calls
// given to run() must create no object that has one.
struct ErrorTrap {
  template <class Calls>
  void run(const Calls& calls) {
    if (setjmp(target) != 0) throw Error(message);
    calls();
  }

  [[noreturn]] void spring(const char* cause) {
    std::snprintf(message, sizeof(message), "%s", cause);
    std::longjmp(target, 1);
  }

  std::jmp_buf target;
  char message[JMSG_LENGTH_MAX];
};

int exif_orientation(std::string_view block) {
  const std::string prefixed = std::string(block.starts_with(kExifPrefix) ? "" : kExifPrefix).append(block);
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> exif(
      exif_data_new_from_data(as_unsigned(prefixed), prefixed.size()), exif_data_unref);
  const ExifEntry* entry = exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(exif.get()));
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

// Owns a jpeg_compress_struct or a jpeg_decompress_struct.
template <class Struct>
struct JpegSession {
  JpegSession() {
    info.err = jpeg_std_error(&errors);
    info.client_data = &trap;
    errors.error_exit = [](j_common_ptr common) {
      char cause[JMSG_LENGTH_MAX];
      common->err->format_message(common, cause);
      static_cast<ErrorTrap*>(common->client_data)->spring(cause);
    };
    // libjpeg only warns of missing data, and paints the rest grey. A single scan that lacks just its end marker is
    // whole, and the other warnings leave a picture that viewers show.
    errors.emit_message = [](j_common_ptr common, int /*level*/) {
      const int code = common->err->msg_code;
      if (code == JWRN_HIT_MARKER ||
          (code == JWRN_JPEG_EOF && reinterpret_cast<j_decompress_ptr>(common)->progressive_mode)) {
        static_cast<ErrorTrap*>(common->client_data)->spring(kCutShort);
      }
    };
  }
  ~JpegSession() { jpeg_destroy(reinterpret_cast<j_common_ptr>(&info)); }
  JpegSession(const JpegSession&) = delete;
  JpegSession& operator=(const JpegSession&) = delete;

  Struct info{};
  jpeg_error_mgr errors{};
  ErrorTrap trap{};
};

// Adobe's files store each ink inverted.
void cmyk_to_rgb(const uint8_t* cmyk, int width, bool inverted, uint8_t* rgb) {
  const int flip = inverted ? 0 : 255;
  for (int x = 0; x < width; ++x, cmyk += 4, rgb += 3) {
    for (int c = 0; c < 3; ++c) rgb[c] = ((cmyk[c] ^ flip) * (cmyk[3] ^ flip) + 127) / 255;
  }
}

DecodedImage decode_jpeg(std::string_view bytes, ImageSize needed) {
  JpegSession<jpeg_decompress_struct> session;
  jpeg_decompress_struct& info = session.info;
  jpeg_progress_mgr progress{.progress_monitor = [](j_common_ptr common) {
    if (reinterpret_cast<j_decompress_ptr>(common)->input_scan_number > kMaxJpegScans) {
      static_cast<ErrorTrap*>(common->client_data)->spring("it has too many progressive scans");
    }
  }};
  session.trap.run([&] {
    jpeg_create_decompress(&info);
    info.progress = &progress;
    jpeg_mem_src(&info, as_unsigned(bytes), bytes.size());
    jpeg_save_markers(&info, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&info, TRUE);
  });

  DecodedImage decoded{.size = checked_size(info.image_width, info.image_height)};
  for (jpeg_saved_marker_ptr marker = info.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view block = as_view(marker->data, marker->data_length);
    if (!block.starts_with(kExifPrefix)) continue;
    decoded.orientation = exif_orientation(block);
    break;
  }
  if (decoded.transposed()) std::swap(needed.width, needed.height);

  // Only halvings have SIMD code.
  int reduction = 8;
  while (reduction > 1 &&
         (decoded.size.width / reduction < needed.width || decoded.size.height / reduction < needed.height)) {
    reduction /= 2;
  }
  info.scale_denom = reduction;
  const bool cmyk = info.out_color_space == JCS_CMYK;
  if (!cmyk) info.out_color_space = JCS_RGB;
  session.trap.run([&] { jpeg_start_decompress(&info); });

  Image& image = decoded.stored = Image(checked_size(info.output_width, info.output_height));
  std::vector<uint8_t> inks(cmyk ? image.width() * 4 : 0);
  session.trap.run([&] {
    for (int y = 0; y < image.height(); ++y) {
      uint8_t* row = cmyk ? inks.data() : image.at(0, y);
      jpeg_read_scanlines(&info, &row, 1);
      if (cmyk) cmyk_to_rgb(row, image.width(), info.saw_Adobe_marker, image.at(0, y));
    }
  });
  return decoded;
}

struct PngSession {
  explicit PngSession(std::string_view bytes) : rest(bytes) {
    png = png_create_read_struct(
        PNG_LIBPNG_VER_STRING, &trap,
        [](png_structp self, const char* cause) { static_cast<ErrorTrap*>(png_get_error_ptr(self))->spring(cause); },
        [](png_structp /*self*/, const char* /*warning*/) {});
    info = png_create_info_struct(png);
    png_set_read_fn(png, &rest, [](png_structp self, uint8_t* out, size_t size) {
      auto& unread = *static_cast<std::string_view*>(png_get_io_ptr(self));
      if (size > unread.size()) png_error(self, kCutShort);
      std::memcpy(out, unread.data(), size);
      unread.remove_prefix(size);
    });
  }
  ~PngSession() { png_destroy_read_struct(&png, &info, nullptr); }
  PngSession(const PngSession&) = delete;
  PngSession& operator=(const PngSession&) = delete;

  std::string_view rest;
  ErrorTrap trap{};
  png_structp png = nullptr;
  png_infop info = nullptr;
};

DecodedImage decode_png(std::string_view bytes) {
  PngSession session(bytes);
  png_structp png = session.png;
  png_infop info = session.info;
  session.trap.run([&] { png_read_info(png, info); });
  const ImageSize size = checked_size(png_get_image_width(png, info), png_get_image_height(png, info));
  const bool is_deep = png_get_bit_depth(png, info) == 16;
  DecodedImage decoded{is_deep ? Image() : Image(size), size};
  std::vector<uint16_t> samples(is_deep ? size.pixels() * 3 : 0);
  const auto row = [&](int64_t y) {
    return is_deep ? reinterpret_cast<uint8_t*>(&samples[y * size.width * 3])
                   : decoded.stored.at(0, static_cast<int>(y));
  };
  session.trap.run([&] {
    png_set_expand(png);
    if (std::endian::native == std::endian::little && is_deep) png_set_swap(png);
    png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    for (int pass = 0; pass < passes; ++pass) {
      for (int y = 0; y < size.height; ++y) png_read_row(png, row(y), nullptr);
    }
    png_read_end(png, info);
  });
  if (is_deep) decoded.stored = to_8_bits(samples, size, 3);
  png_uint_32 exif_size = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(png, info, &exif_size, &exif) != 0)
    decoded.orientation = exif_orientation(as_view(exif, exif_size));
  return decoded;
}

DecodedImage decode_webp(std::string_view bytes) {
  WebPBitstreamFeatures features;
  if (WebPGetFeatures(as_unsigned(bytes), bytes.size(), &features) != VP8_STATUS_OK)
    throw Error("its header is damaged");
  if (features.has_animation) throw Error("it is an animation");
  const ImageSize size = checked_size(features.width, features.height);
  DecodedImage decoded{Image(size), size};
  if (!WebPDecodeRGBInto(as_unsigned(bytes), bytes.size(), decoded.stored.at(0, 0), size.pixels() * 3,
                         size.width * 3)) {
    throw Error("the data is damaged or ends early");
  }
  const WebPData data{as_unsigned(bytes), bytes.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> demuxer(WebPDemux(&data), WebPDemuxDelete);
  WebPChunkIterator exif;
  if (demuxer && WebPDemuxGetChunk(demuxer.get(), "EXIF", 1, &exif)) {
    decoded.orientation = exif_orientation(as_view(exif.chunk.bytes, exif.chunk.size));
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return decoded;
}

DecodedImage decode_bmp(std::string_view bytes) {
  int width = 0;
  int height = 0;
  if (!stbi_info_from_memory(as_unsigned(bytes), bytes.size(), &width, &height, nullptr)) {
    throw Error("its header is damaged, or it is a compressed BMP");
  }
  const ImageSize size = checked_size(width, std::abs(int64_t{height}));
  if (size.pixels() > 8 * std::ssize(bytes)) throw Error(kCutShort);

  // stb reads zeros past the end without a word, so the callbacks watch for it.
  struct Stream {
    std::string_view rest;
    bool starved = false;
  } stream{bytes};
  const stbi_io_callbacks callbacks{
      .read =
          [](void* user, char* out, int wanted) {
            Stream& self = *static_cast<Stream*>(user);
            const size_t got = self.rest.copy(out, wanted);
            self.rest.remove_prefix(got);
            self.starved |= got == 0;
            return static_cast<int>(got);
          },
      .skip =
          [](void* user, int count) {
            std::string_view& rest = static_cast<Stream*>(user)->rest;
            rest.remove_prefix(std::min<size_t>(count, rest.size()));
          },
      .eof = [](void* user) { return static_cast<int>(static_cast<Stream*>(user)->rest.empty()); }};
  const std::unique_ptr<uint8_t, decltype(&stbi_image_free)> pixels(
      stbi_load_from_callbacks(&callbacks, &stream, &width, &height, nullptr, 3), stbi_image_free);
  if (stream.starved) throw Error(kCutShort);
  if (!pixels || size != ImageSize{width, height}) throw Error("the data is damaged");
  DecodedImage decoded{Image(size), size};
  std::memcpy(decoded.stored.at(0, 0), pixels.get(), size.pixels() * 3);
  return decoded;
}

enum class Format : uint8_t { kOther, kJpeg, kPng, kWebp, kBmp, kTiff };

Format format_of(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xD8")) return Format::kJpeg;
  if (bytes.starts_with("\x89PNG")) return Format::kPng;
  if (bytes.starts_with("RIFF") && bytes.size() >= 12 && bytes.substr(8, 4) == "WEBP") return Format::kWebp;
  if (bytes.starts_with("BM")) return Format::kBmp;
  return bytes.starts_with("II") || bytes.starts_with("MM") ? Format::kTiff : Format::kOther;
}

DecodedImage decode_by_content(std::string_view bytes, ImageSize needed) {
  const Format format = format_of(bytes);
  if (format == Format::kJpeg) return decode_jpeg(bytes, needed);
  if (format == Format::kPng) return decode_png(bytes);
  if (format == Format::kWebp) return decode_webp(bytes);
  if (format == Format::kBmp) return decode_bmp(bytes);
  if (format == Format::kTiff) return decode_tiff(bytes);
  if (bytes.starts_with("version https://git-lfs")) throw Error("it is a Git LFS pointer; run git lfs pull");
  throw Error(bytes.empty() ? "the file is empty" : "it is not JPEG, PNG, WebP, TIFF or BMP");
}

}  // namespace

bool starts_like_image(std::string_view start) { return format_of(start) != Format::kOther; }

ImageSize checked_size(int64_t width, int64_t height) {
  if (width < 1 || height < 1 || width * height > kMaxImagePixels) {
    throw Error(fmt::format("it is {}x{}, expected 1 to {} pixels", width, height, kMaxImagePixels));
  }
  return {static_cast<int>(width), static_cast<int>(height)};
}

DecodedImage decode_image(std::string_view bytes, ImageSize needed, const std::filesystem::path& path) {
  try {
    DecodedImage decoded = decode_by_content(bytes, needed);
    if (decoded.transposed()) std::swap(decoded.size.width, decoded.size.height);
    return decoded;
  } catch (const Error& error) {
    throw FileError(fmt::format("{}: cannot be decoded: {}", path.string(), error.what()));
  }
}

std::string encode_jpeg(const Image& image) {
  // Appends to a string, so that nothing is left to free after an error.
  struct Destination : jpeg_destination_mgr {
    std::string bytes;

    static boolean grow(j_compress_ptr info) {
      auto& self = *static_cast<Destination*>(info->dest);
      const size_t used = self.bytes.size();
      self.free_in_buffer = used + 4096;
      self.bytes.resize(used + self.free_in_buffer);
      self.next_output_byte = reinterpret_cast<uint8_t*>(self.bytes.data()) + used;
      return TRUE;
    }
  } destination{};
  destination.init_destination = [](j_compress_ptr info) { Destination::grow(info); };
  destination.empty_output_buffer = Destination::grow;
  destination.term_destination = [](j_compress_ptr /*info*/) {};

  JpegSession<jpeg_compress_struct> session;
  jpeg_compress_struct& info = session.info;
  session.trap.run([&] {
    jpeg_create_compress(&info);
    info.dest = &destination;
    info.image_width = image.width();
    info.image_height = image.height();
    info.input_components = 3;
    info.in_color_space = JCS_RGB;
    jpeg_set_defaults(&info);
    jpeg_set_quality(&info, kJpegQuality, TRUE);
    jpeg_start_compress(&info, TRUE);
    for (int y = 0; y < image.height(); ++y) {
      auto* row = const_cast<uint8_t*>(image.at(0, y));
      jpeg_write_scanlines(&info, &row, 1);
    }
    jpeg_finish_compress(&info);
  });
  destination.bytes.resize(destination.bytes.size() - destination.free_in_buffer);
  return std::move(destination.bytes);
}

std::string encode_png(const Image& image) {
  png_image png{.version = PNG_IMAGE_VERSION,
                .width = static_cast<png_uint_32>(image.width()),
                .height = static_cast<png_uint_32>(image.height()),
                .format = PNG_FORMAT_RGB};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
  std::string bytes(size, '\0');
  if (!png_image_write_to_memory(&png, bytes.data(), &size, 0, image.at(0, 0), 0, nullptr)) throw Error(png.message);
  bytes.resize(size);
  return bytes;
}

}  // namespace berth::detect

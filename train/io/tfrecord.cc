// A record is a little-endian 64-bit length, the length's checksum, the bytes, and their checksum.
#include "berth/train/tfrecord.h"

#include <fmt/core.h>
#include <glob.h>
#include <isa-l/crc.h>
#include <zlib.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "berth/host/error.h"

namespace berth {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr size_t kChecksumBytes = sizeof(uint32_t);
constexpr size_t kHeaderBytes = kLengthBytes + kChecksumBytes;
constexpr size_t kBufferBytes = 16 << 10;
// A record grows by this much at a time, so that a length which the file cannot back takes little memory.
constexpr size_t kGrowthBytes = 16 << 20;

std::string last_error() { return std::generic_category().message(errno); }

// CRC32C, rotated and shifted as TensorFlow does.
uint32_t checksum(std::string_view bytes) {
  auto* data = reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data()));
  return std::rotr(~crc32_iscsi(data, static_cast<int>(bytes.size()), ~0U), 15) + 0xA282EAD8U;
}

template <class Number>
std::string_view bytes_of(const Number& number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

bool is_header(std::string_view bytes) {
  return bytes.size() == kHeaderBytes &&
         bytes.substr(kLengthBytes) == bytes_of(checksum(bytes.substr(0, kLengthBytes)));
}

// A plain file may start with either signature too, so is_header() is asked first.
bool looks_compressed(std::string_view bytes) {
  if (bytes.size() < 2) return false;
  const int signature = static_cast<uint8_t>(bytes[0]) << 8 | static_cast<uint8_t>(bytes[1]);
  return signature == 0x1F8B || ((signature & 0x8F00) == 0x0800 && signature % 31 == 0);
}

// A file's bytes, unpacked if they are compressed. Throws Error with the bare cause.
class Input {
 public:
  explicit Input(const fs::path& path, uint64_t offset = 0) : file_(std::fopen(path.c_str(), "rbe")) {
    if (!file_ || (offset != 0 && fseeko(file_.get(), offset, SEEK_SET) != 0)) throw Error(last_error());
    refill();
    const std::string_view start(buffer_.data(), std::min<size_t>(stream_.avail_in, kHeaderBytes));
    compressed_ = offset == 0 && !is_header(start) && looks_compressed(start);
    constexpr int kGzipOrZlib = MAX_WBITS + 32;
    if (compressed_ && inflateInit2(&stream_, kGzipOrZlib) != Z_OK) throw std::bad_alloc();
  }
  ~Input() {
    if (compressed_) inflateEnd(&stream_);
  }
  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;

  bool compressed() const { return compressed_; }

  // Shorter than `count` only at the end.
  std::string read(size_t count) {
    std::string bytes;
    size_t filled = 0;
    while (filled < count && (stream_.avail_in != 0 || refill() || inside_stream_)) {
      if (filled == bytes.size()) bytes.resize(std::min(count, filled + kGrowthBytes));
      char* out = bytes.data() + filled;
      filled += compressed_ ? unpack(out, bytes.size() - filled) : copy(out, bytes.size() - filled);
    }
    bytes.resize(filled);
    return bytes;
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  bool refill() {
    stream_.next_in = reinterpret_cast<Bytef*>(buffer_.data());
    stream_.avail_in = std::fread(buffer_.data(), 1, buffer_.size(), file_.get());
    if (std::ferror(file_.get())) throw Error(last_error());
    return stream_.avail_in != 0;
  }

  size_t copy(char* out, size_t room) {
    const size_t count = std::min<size_t>(room, stream_.avail_in);
    std::memcpy(out, stream_.next_in, count);
    stream_.next_in += count;
    stream_.avail_in -= count;
    return count;
  }

  size_t unpack(char* out, size_t room) {
    stream_.next_out = reinterpret_cast<Bytef*>(out);
    stream_.avail_out = room;
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status == Z_BUF_ERROR) throw Error("the compressed data ends early, so the file was cut short");
    if (status != Z_OK && status != Z_STREAM_END) {
      throw Error(fmt::format("the compressed data is damaged: {}", stream_.msg ? stream_.msg : zError(status)));
    }
    inside_stream_ = status == Z_OK;
    if (!inside_stream_) inflateReset(&stream_);  // Files that were joined hold several streams.
    return room - stream_.avail_out;
  }

  std::unique_ptr<std::FILE, Close> file_;
  std::string buffer_ = std::string(kBufferBytes, '\0');
  z_stream stream_{};  // Its input is the unread part of the buffer, in a plain file too.
  bool compressed_ = false;
  bool inside_stream_ = false;
};

std::optional<std::string> next_record(Input& input, bool first) {
  const std::string header = input.read(kHeaderBytes);
  if (header.empty()) return std::nullopt;
  if (!is_header(header)) {
    throw Error(first                          ? "the file is not a TFRecord, or its first header is damaged"
                : header.size() < kHeaderBytes ? "the file ends inside its header, so it was cut short"
                                               : "its length fails the CRC check, so the file is damaged");
  }
  uint64_t length = 0;
  std::memcpy(&length, header.data(), kLengthBytes);
  if (length > kMaxRecordBytes)
    throw Error(fmt::format("it has {} bytes, and the limit is {}", length, kMaxRecordBytes));
  std::string record = input.read(length + kChecksumBytes);
  if (record.size() < length + kChecksumBytes) {
    throw Error(
        fmt::format("it needs {} more bytes, so the file was cut short", length + kChecksumBytes - record.size()));
  }
  if (!record.ends_with(bytes_of(checksum({record.data(), length})))) {
    throw Error("its data fails the CRC check, so the file is damaged");
  }
  record.resize(length);
  return record;
}

std::vector<fs::path> matches_of(const std::string& pattern) {
  glob_t found{};
  const std::unique_ptr<glob_t, decltype(&globfree)> release(&found, globfree);
  glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

}  // namespace

std::string describe_record(const fs::path& path, RecordPosition position) {
  return fmt::format("{}: record {} at offset {}", path.native(), position.index, position.offset);
}

struct TfRecordReader::State {
  explicit State(const fs::path& file) : path(file), input(file) {}

  fs::path path;
  Input input;
  RecordPosition last;
  RecordPosition next;
  bool ended = false;
};

TfRecordReader::TfRecordReader(const fs::path& path) {
  try {
    state_ = std::make_unique<State>(path);
  } catch (const Error& error) {
    throw FileError(fmt::format("{}: cannot be read: {}", path.string(), error.what()));
  }
}

TfRecordReader::~TfRecordReader() = default;
TfRecordReader::TfRecordReader(TfRecordReader&&) noexcept = default;
TfRecordReader& TfRecordReader::operator=(TfRecordReader&&) noexcept = default;

std::optional<std::string> TfRecordReader::next() {
  State& state = *state_;
  if (std::exchange(state.ended, true)) return std::nullopt;
  try {
    std::optional<std::string> record = next_record(state.input, state.next.index == 0);
    state.ended = !record;
    if (!record) return std::nullopt;
    state.last = state.next;
    state.next = {state.last.index + 1, state.last.offset + kHeaderBytes + record->size() + kChecksumBytes};
    return record;
  } catch (const Error& error) {
    throw FileError(fmt::format("{}: {}", describe_record(state.path, state.next), error.what()));
  }
}

RecordPosition TfRecordReader::position() const { return state_->last; }

std::string TfRecordReader::place() const { return describe_record(state_->path, state_->last); }

bool TfRecordReader::compressed() const { return state_->input.compressed(); }

std::string read_record(const fs::path& path, RecordPosition position) {
  try {
    Input input(path, position.offset);
    std::optional<std::string> record = next_record(input, position.offset == 0);
    if (!record) throw Error("the file ends before it");
    return *std::move(record);
  } catch (const Error& error) {
    throw FileError(fmt::format("{}: {}", describe_record(path, position), error.what()));
  }
}

struct TfRecordWriter::State {
  void require(bool succeeded) const {
    if (!succeeded) throw FileError(fmt::format("{}: cannot be written: {}", path, last_error()));
  }

  std::string path;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file{nullptr, gzclose};
};

// With "T", zlib writes the bytes as they are.
TfRecordWriter::TfRecordWriter(const fs::path& path, Compression compression)
    : TfRecordWriter(path, compression == Compression::kGzip ? "wbe" : "wbeT") {}

TfRecordWriter TfRecordWriter::append_to(const fs::path& path) { return {path, "abeT"}; }

TfRecordWriter::TfRecordWriter(const fs::path& path, const char* zlib_mode) : state_(std::make_unique<State>()) {
  state_->path = path;
  state_->file.reset(gzopen(path.c_str(), zlib_mode));
  state_->require(state_->file != nullptr);
  gzbuffer(state_->file.get(), kBufferBytes);
}

TfRecordWriter::~TfRecordWriter() = default;
TfRecordWriter::TfRecordWriter(TfRecordWriter&&) noexcept = default;
TfRecordWriter& TfRecordWriter::operator=(TfRecordWriter&&) noexcept = default;

void TfRecordWriter::write(std::string_view record) {
  if (!state_->file) throw InvalidArgument(fmt::format("TfRecordWriter: {} is closed", state_->path));
  const uint64_t length = record.size();
  if (length > kMaxRecordBytes) {
    throw InvalidArgument(fmt::format("TfRecordWriter: a record for {} has {} bytes, and the limit is {}", state_->path,
                                      length, kMaxRecordBytes));
  }
  const uint32_t length_checksum = checksum(bytes_of(length));
  const uint32_t record_checksum = checksum(record);
  for (const std::string_view part : {bytes_of(length), bytes_of(length_checksum), record, bytes_of(record_checksum)}) {
    state_->require(gzwrite(state_->file.get(), part.data(), part.size()) == std::ssize(part));
  }
}

void TfRecordWriter::close() {
  if (state_->file) state_->require(gzclose(state_->file.release()) == Z_OK);
}

std::vector<fs::path> list_shards(const fs::path& pattern) {
  std::error_code error;
  if (fs::exists(pattern, error)) return {pattern};
  const std::string& text = pattern.native();
  const size_t at = text.find_last_not_of("0123456789");
  const bool counted = at != std::string::npos && at + 1 < text.size() && text[at] == '@';
  const std::string sharded =
      fmt::format("{}-[0-9]*-of-{:0>5}*", counted ? text.substr(0, at) : text, counted ? text.substr(at + 1) : "[0-9]");
  std::vector<fs::path> files = matches_of(text);
  if (files.empty()) files = matches_of(sharded);
  if (files.empty()) throw FileError(text + ": No such file or directory, and none matches it as a pattern");
  std::sort(files.begin(), files.end());
  return files;
}

}  // namespace berth

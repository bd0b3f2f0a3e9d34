// TensorFlow's TFRecord files: byte strings, each framed by its length and two checksums.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace berth {

// A longer record is refused from its header, before any memory is taken.
inline constexpr uint64_t kMaxRecordBytes = uint64_t{1} << 30;

// Both count from 0. The offsets of a compressed file are those of its unpacked bytes.
struct RecordPosition {
  int64_t index = 0;
  uint64_t offset = 0;
};

// As errors name a record: "train.record: record 3 at offset 81920".
std::string describe_record(const std::filesystem::path& path, RecordPosition position);

// Reads one file from front to back. A gzip or zlib file is recognised by its content. One thread at a time.
//
//   while (auto record = reader.next()) use(parse_example(*record));
class TfRecordReader {
 public:
  explicit TfRecordReader(const std::filesystem::path& path);  // Throws FileError.
  ~TfRecordReader();
  TfRecordReader(TfRecordReader&&) noexcept;
  TfRecordReader& operator=(TfRecordReader&&) noexcept;

  // Empty after the last record. A bad checksum or a cut file is a FileError that names the record, and nothing
  // follows it.
  std::optional<std::string> next();

  RecordPosition position() const;  // Of the record that next() last gave.
  std::string place() const;        // describe_record() of that one.
  bool compressed() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The record that a reader found at `position`, in a file that is not compressed. Thread-safe. Throws FileError.
std::string read_record(const std::filesystem::path& path, RecordPosition position);

enum class Compression : uint8_t { kNone, kGzip };

// Replaces a file that is there. Every failure to write is a FileError. One thread at a time.
class TfRecordWriter {
 public:
  explicit TfRecordWriter(const std::filesystem::path& path, Compression compression = Compression::kNone);
  // Writes after the records of a file that is not compressed, or makes the file.
  static TfRecordWriter append_to(const std::filesystem::path& path);
  ~TfRecordWriter();
  TfRecordWriter(TfRecordWriter&&) noexcept;
  TfRecordWriter& operator=(TfRecordWriter&&) noexcept;

  // Throws InvalidArgument past kMaxRecordBytes, or after close().
  void write(std::string_view record);
  // The destructor closes too, but cannot say that the last bytes did not reach the file.
  void close();

 private:
  TfRecordWriter(const std::filesystem::path& path, const char* zlib_mode);

  struct State;
  std::unique_ptr<State> state_;
};

// The files that `pattern` stands for, sorted: the file of that name, the matches of a glob such as "train-*.record",
// or the shards "NAME-00000-of-00010" and so on for "NAME" or "NAME@10". Throws FileError if there is none.
std::vector<std::filesystem::path> list_shards(const std::filesystem::path& pattern);

// tf.train.Example, the message that most TFRecords hold.
using BytesList = std::vector<std::string>;
using FloatList = std::vector<float>;
using Int64List = std::vector<int64_t>;
using Feature = std::variant<BytesList, FloatList, Int64List>;

//   Example example{{{"label", Int64List{3}}, {"pixels", BytesList{pixels}}}};
struct Example {
  std::map<std::string, Feature, std::less<>> features;

  // Empty if the feature is absent. Each throws InvalidArgument if it holds values of another type.
  const BytesList& bytes(std::string_view name) const;
  const FloatList& floats(std::string_view name) const;
  const Int64List& int64s(std::string_view name) const;

  bool operator==(const Example&) const = default;
};

// Skips unknown fields without entering them, so a SequenceExample gives its context. Throws InvalidArgument if `bytes`
// is not such a message.
Example parse_example(std::string_view bytes);
std::string serialize_example(const Example& example);

}  // namespace berth

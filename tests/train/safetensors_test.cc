#include "berth/train/safetensors.h"

#include <sys/resource.h>

#include <csignal>

#include "berth/core/ops/creation.h"
#include "tests/support/errors.h"
#include "tests/support/scratch_folder.h"

namespace berth {
namespace {

using test::contents_of;
using test::ScratchFolder;
namespace fs = std::filesystem;

const fs::path kGolden = BERTH_SOURCE_DIR "/tests/train/golden";

std::string with_header(const std::string& header, size_t data_bytes) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + std::string(data_bytes, '\0');
}

TEST(Safetensors, ReadsWhatPythonWrote) {
  const TensorFile file = load_safetensors(kGolden / "python.safetensors");
  EXPECT_EQ(file.metadata, (std::map<std::string, std::string>{{"names", "[\"猫\", \"dog\"]"}}));
  EXPECT_EQ(file.skipped, (std::map<std::string, std::string>{{"rank7", "F32"}}));
  EXPECT_EQ(file.tensors.size(), 8);
  EXPECT_EQ(file.tensors.at("bn.num_batches_tracked").to_integers(), std::vector{7});
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kUInt8, DType::kInt32}) {
    const Tensor& tensor = file.tensors.at(std::string(to_string(dtype)));
    EXPECT_EQ(tensor.dtype(), dtype);
    EXPECT_EQ(tensor.shape(), (Shape{2, 3}));
    EXPECT_EQ(tensor.to_vector(), (std::vector<float>{0, 1, 2, 3, 4, 5}));
  }
  EXPECT_EQ(file.tensors.at("scalar").rank(), 0);
  EXPECT_EQ(file.tensors.at("scalar").item(), -1.5);
  EXPECT_EQ(file.tensors.at("empty").shape(), (Shape{0, 4}));
}

TEST(Safetensors, ConvertsTheTypesThatTensorsLack) {
  const auto bytes = []<class T, size_t kCount>(const T(&values)[kCount]) {
    return std::string(reinterpret_cast<const char*>(values), sizeof values);
  };
  const std::string header = R"({"ids": {"dtype": "I64", "shape": [2], "data_offsets": [0, 16]},
      "weight": {"dtype": "F64", "shape": [2], "data_offsets": [16, 32]},
      "huge": {"dtype": "U64", "shape": [1], "data_offsets": [32, 40]},
      "mask": {"dtype": "BOOL", "shape": [2], "data_offsets": [40, 42]},
      "small": {"dtype": "I8", "shape": [2], "data_offsets": [42, 44]}})";
  const ScratchFolder folder;
  const TensorFile file = load_safetensors(
      folder.write("wide", with_header(header, 0) + bytes({INT64_MAX, int64_t{-3}}) + bytes({0.1, -2.0}) +
                               bytes({uint64_t{1} << 63}) + bytes({true, false}) + bytes({int8_t{-128}, int8_t{5}})));
  EXPECT_EQ(file.tensors.at("ids").to_int64s(), (std::vector<int64_t>{INT64_MAX, -3}));
  EXPECT_EQ(file.tensors.at("weight").to_vector(), (std::vector{0.1F, -2.0F}));
  EXPECT_EQ(file.tensors.at("mask").dtype(), DType::kBool);
  EXPECT_EQ(file.tensors.at("mask").to_integers(), (std::vector{1, 0}));
  EXPECT_EQ(file.tensors.at("small").to_integers(), (std::vector{-128, 5}));
  EXPECT_EQ(file.skipped, (std::map<std::string, std::string>{{"huge", "U64"}}));

  const fs::path again = folder.write("again", "");
  save_safetensors(again, file);
  EXPECT_THAT(contents_of(again), testing::AllOf(testing::HasSubstr("\"I64\""), testing::HasSubstr("\"BOOL\"")));
  EXPECT_EQ(load_safetensors(again).tensors.at("ids").to_int64s(), (std::vector<int64_t>{INT64_MAX, -3}));
}

// make_golden.py checks that Python reads berth.safetensors.
TEST(Safetensors, WritesWhatPythonReads) {
  const ScratchFolder folder;
  const fs::path path = folder.write("weights.safetensors", "replaced");
  TensorFile file = load_safetensors(kGolden / "python.safetensors");
  file.tensors.erase("bn.num_batches_tracked");
  save_safetensors(path, file);
  EXPECT_EQ(contents_of(path), contents_of(kGolden / "berth.safetensors"));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(Safetensors, RefusesAFileCutAnywhere) {
  const ScratchFolder folder;
  const std::string whole = contents_of(kGolden / "python.safetensors");
  ASSERT_FALSE(whole.empty());
  for (size_t size = 0; size < whole.size(); size += 3) {
    const fs::path path = folder.write("cut", whole.substr(0, size));
    EXPECT_ERROR(FileError, load_safetensors(path), size < 8 ? "only" : "cut short");
  }
}

TEST(Safetensors, NamesTheFileAndTheCause) {
  const auto one = [](const std::string& shape, const std::string& offsets, size_t data_bytes) {
    return with_header(R"({"w":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}", data_bytes);
  };
  const std::string entry = R"({"dtype":"U8","shape":[4],"data_offsets":[0,4]})";
  const std::pair<std::string, std::string> cases[] = {
      {"PK\x03\x04 a zip archive, as a .pt is", "the limit is 100000000"},
      {with_header("{\"w\":", 0), "not a JSON object"},
      {with_header("[]", 0), "not a JSON object"},
      {with_header(std::string(100'000, '['), 0), "nested too deeply"},
      {with_header(R"({"w":3})", 0), "no dtype"},
      {with_header(R"({"__metadata__":{"epoch":3}})", 0), "map of strings"},
      {with_header("{\"w\":" + entry + ",\"w\":" + entry + "}", 4), "twice"},
      {with_header("{\"a\":" + entry + ",\"b\":" + entry + "}", 4), "starts at byte 0, expected 4"},
      {one("[-1]", "[0,4]", 4), "needs shape"},
      {one("[1.5]", "[0,4]", 4), "needs shape"},
      {one("[4611686018427387904,0,4]", "[0,0]", 0), "too large"},
      {one("[2]", "[0,4]", 4), "need 8"},
      {one("[1]", "[4,0]", 4), "[begin, end]"},
      {one("[1]", "[4,8]", 8), "starts at byte 4"},
      {one("[1]", "[0,4]", 9), "it has 9"},
  };
  const ScratchFolder folder;
  for (const auto& [bytes, cause] : cases) {
    const fs::path path = folder.write("bad.safetensors", bytes);
    EXPECT_ERROR(FileError, load_safetensors(path), path.string(), cause);
  }
  EXPECT_ERROR(FileError, load_safetensors(folder.path() / "absent"), "No such file");
  EXPECT_ERROR(FileError, load_safetensors(folder.path()), "directory");
}

TEST(Safetensors, AFailedSaveLeavesTheOldFile) {
  const ScratchFolder folder;
  const fs::path path = folder.write("weights.safetensors", "old");
  EXPECT_THROW(save_safetensors(path, {.tensors = {{"w", Tensor()}}}), InvalidArgument);
  EXPECT_THROW(save_safetensors(path, {.metadata = {{"name", "\xFF"}}}), InvalidArgument);
  EXPECT_THROW(save_safetensors(folder.path() / "absent/weights", {}), FileError);

  // A limit on file size stands in for a full disk.
  const TensorFile large{.tensors = {{"w", zeros({10'000})}}};
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_ERROR(FileError, save_safetensors(path, large), "cannot be written");
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_EQ(contents_of(path), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

}  // namespace
}  // namespace berth

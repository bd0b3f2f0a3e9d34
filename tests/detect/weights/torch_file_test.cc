// Files from torch.save. golden/make_golden.py wrote the good ones.
#include "detect/weights/torch_file.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <zip.h>

#include "berth/berth.h"
#include "berth/detect/model_file.h"
#include "detect/weights/pickle.h"
#include "tests/support/errors.h"
#include "tests/support/scratch_folder.h"

namespace berth::detect {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using ::testing::ElementsAre;
using ::testing::Key;

fs::path golden(const char* name) { return fs::path(BERTH_SOURCE_DIR) / "tests/detect/weights/golden" / name; }

std::string text(std::string_view value) { return fmt::format("U{}{}", static_cast<char>(value.size()), value); }

std::string repeated(std::string_view piece, size_t times) {
  std::string all;
  while (times-- > 0) all += piece;
  return all;
}

// The pickle of {"w": a tensor with one axis, in the storage "0"}.
std::string one_tensor(int32_t offset, int32_t size, int32_t stride, const std::string& type = "Float") {
  const auto number = [](int32_t value) { return "J" + std::string(reinterpret_cast<const char*>(&value), 4); };
  return "}" + text("w") + "ctorch._utils\n_rebuild_tensor_v2\n((" + text("storage") + "ctorch\n" + type + "Storage\n" +
         text("0") + "tQ" + number(offset) + number(size) + "\x85" + number(stride) + "\x85tRs.";
}

class TorchFile : public ::testing::Test {
 protected:
  fs::path zip(const std::map<std::string, std::string>& entries) const {
    fs::path path = folder_.path() / "made.pt";
    zip_t* archive = zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, nullptr);
    for (const auto& [name, bytes] : entries) {
      zip_file_add(archive, ("made/" + name).c_str(), zip_source_buffer(archive, bytes.data(), bytes.size(), 0), 0);
    }
    EXPECT_EQ(zip_close(archive), 0);
    return path;
  }
  StateDict read_pickle(const std::string& pickle) const {
    return read_tensors(zip({{"data.pkl", pickle}, {"data/0", std::string(16, '\0')}}));
  }
  StateDict read_bytes(std::string_view bytes) const { return read_tensors(folder_.write("best.pt", bytes)); }

  DeviceScope on_{"cpu"};
  test::ScratchFolder folder_;
};

TEST_F(TorchFile, PrefersTheMovingAverageAndPassesOverTheRest) {
  const TorchNetwork network = read_torch_file(golden("whole.pt"));
  EXPECT_THAT(network.tensors,
              ElementsAre(Key("model.0.weight"), Key("model.1.bias"), Key("model.1.num_batches_tracked"),
                          Key("model.1.running_mean"), Key("model.1.running_var"), Key("model.1.weight")));
  const Tensor& weight = network.tensors.at("model.0.weight");  // Stored with its channels last.
  EXPECT_EQ(weight.dtype(), DType::kFloat16);
  EXPECT_EQ(weight.shape(), Shape({1, 2, 1, 3}));
  EXPECT_THAT(weight.to_vector(), ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_EQ(network.modules.at("model.2"), "SiLU");
  EXPECT_THAT(network.classes, ElementsAre("dog", "猫"));
  EXPECT_EQ(network.imgsz, 128);
}

TEST_F(TorchFile, ReadsAStrippedCheckpointInTheNewestProtocol) {
  const TorchNetwork network = read_torch_file(golden("stripped.pt"));
  EXPECT_THAT(network.tensors.at("model.0.weight").to_vector(), ElementsAre(10, 11, 12, 13, 14, 15));
  EXPECT_THAT(network.classes, ElementsAre("dog", "猫"));
  EXPECT_EQ(network.imgsz, 320);
}

TEST_F(TorchFile, ReadsAStateDictOfViewsUnderAnyFileName) {
  const StateDict state = read_tensors(folder_.write("weights.bin", test::contents_of(golden("state.pt"))));
  ASSERT_THAT(state, ElementsAre(Key("count"), Key("repeated"), Key("tail"), Key("turned")));
  EXPECT_THAT(state.at("count").to_integers(), ElementsAre(3)) << "it is stored as int64";
  EXPECT_THAT(state.at("repeated").to_vector(), ElementsAre(1, 1));
  EXPECT_THAT(state.at("tail").to_vector(), ElementsAre(4, 5));
  EXPECT_THAT(state.at("turned").to_vector(), ElementsAre(0, 3, 1, 4, 2, 5));
}

TEST_F(TorchFile, KeepsInt64AndBool) {
  const int64_t numbers[] = {INT64_MAX, 0, -(int64_t{1} << 40)};
  const std::string stored(reinterpret_cast<const char*>(numbers), sizeof numbers);
  const StateDict wide = read_tensors(zip({{"data.pkl", one_tensor(0, 2, 2, "Long")}, {"data/0", stored}}));
  EXPECT_THAT(wide.at("w").to_int64s(), ElementsAre(numbers[0], numbers[2]));
  const StateDict mask = read_tensors(zip({{"data.pkl", one_tensor(0, 2, 1, "Bool")}, {"data/0", "\1\0"s}}));
  EXPECT_EQ(mask.at("w").dtype(), DType::kBool);
  EXPECT_THAT(mask.at("w").to_integers(), ElementsAre(1, 0));
}

TEST_F(TorchFile, SaysWhatAForeignOrBrokenFileIs) {
  EXPECT_ERROR(FileError, read_tensors(folder_.path() / "none.pt"), "none.pt", "No such file");
  EXPECT_ERROR(FileError, read_bytes(""), "best.pt", "empty");
  EXPECT_ERROR(FileError, read_bytes("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull");
  EXPECT_ERROR(FileError, read_bytes("<!DOCTYPE html>"), "web page");
  EXPECT_ERROR(FileError, read_bytes("\x89PNG"), "neither a zip archive");
  EXPECT_ERROR(FileError, read_tensors(golden("legacy.pt")), "before 1.6");
  EXPECT_ERROR(FileError, read_tensors(zip({{"data.pkl", "N."}, {"constants.pkl", ")."}})), "TorchScript");
  EXPECT_ERROR(FileError, read_tensors(zip({{"photo.jpg", ""}})), "without the data.pkl");
  EXPECT_ERROR(FileError, read_tensors(zip({{"data.pkl", one_tensor(0, 1, 1)}})), "data/0 is missing");

  std::string bytes = test::contents_of(golden("whole.pt"));
  for (size_t size = 4; size < bytes.size(); size += 97) {
    EXPECT_ERROR(FileError, read_bytes(bytes.substr(0, size)), "cut short");
  }
  bytes[bytes.find("dog")] = 'f';
  EXPECT_ERROR(FileError, read_bytes(bytes), "data.pkl is damaged");
}

TEST_F(TorchFile, KeepsWithinItsStorageAndItsLimits) {
  EXPECT_EQ(read_pickle(one_tensor(1, 2, 2)).at("w").numel(), 2);
  EXPECT_ERROR(FileError, read_pickle(one_tensor(2, 2, 2)), "tensor w", "past the end");
  EXPECT_ERROR(FileError, read_pickle(one_tensor(3, 2, -1)), "tensor w", "malformed");
  EXPECT_ERROR(FileError, read_pickle(one_tensor(0, INT32_MAX, 0)), "takes the weights past");
  EXPECT_ERROR(FileError, read_pickle("}."), "neither a module nor a state dict");
  EXPECT_ERROR(FileError, read_pickle("N(s."), "more from its stack");
  EXPECT_ERROR(FileError, read_pickle("X\xff\xff\xff\xff"), "ends early");
  EXPECT_ERROR(FileError, read_pickle("ios\nsystem\n."), "opcode 0x69");
  EXPECT_ERROR(FileError, read_pickle(repeated("(", kMaxPickleNesting + 1)), "nested more than 1000");
  EXPECT_ERROR(FileError, read_pickle(repeated("N", kMaxPickleValues + 1)), "more than 1000000 values");
  EXPECT_ERROR(FileError, read_pickle(std::string(kMaxPickleBytes + 1, '0')), "the limit is 16777216");

  // A module whose two children are what the memo holds at `children`, and which the memo then holds at `self`.
  const auto module = [](char self, char children) {
    const std::string child = "h"s + children;
    return "cm\nM\n)\x81q"s + self + "}" + text("_modules") + "}(" + text("a") + child + text("b") + child + "usb";
  };
  EXPECT_ERROR(FileError, read_pickle(module(1, 1) + "."), "nested more than 32");
  std::string doubling = "Nq\x01";
  for (char level = 2; level < 30; ++level) doubling += module(level, level - 1);
  EXPECT_ERROR(FileError, read_pickle(doubling + "."), "more than 100000 modules");
}

TEST_F(TorchFile, RefusesRelativesThatHaveAllOfYolov8sTensors) {
  const auto detector = make_detector("yolov8n", 2);
  const auto load_with = [&](const std::string& name) {
    StateDict state = detector->state_dict();
    state[name] = zeros({1});
    save_safetensors(folder_.path() / "other.pt", {.tensors = state});
    return load_model(folder_.path() / "other.pt");
  };
  EXPECT_EQ(load_with("checkpoint/model.0.conv.weight").detector->architecture(), "yolov8n");
  EXPECT_ERROR(FileError, load_with("model.22.proto.cv1.conv.weight"), "other.pt", "segmentation");
  EXPECT_ERROR(FileError, load_with("model.22.cv4.0.0.conv.weight"), "poses");
  EXPECT_ERROR(FileError, load_with("model.0.conv.bias"), "fused");
  EXPECT_ERROR(FileError, load_with("model.2.m.1.cv1.conv.weight"), "model.2.m.1.cv1.conv.weight", "yolov8n");
}

TEST_F(TorchFile, ReadsARealCheckpointWithItsOwnActivations) {
  const char* data = std::getenv("BERTH_TEST_DATA");
  if (data == nullptr) GTEST_SKIP() << "BERTH_TEST_DATA is not set";
  const Model model = load_model(fs::path(data) / "bccd/yolov8n.pt");
  EXPECT_THAT(model.classes, ElementsAre("Platelets", "RBC", "WBC"));
  EXPECT_EQ(model.imgsz, 320);
  EXPECT_EQ(model.detector->architecture(), "yolov8n-linear-sppf");
  save_model(folder_.path() / "saved.safetensors", model);
  EXPECT_EQ(load_model(folder_.path() / "saved.safetensors").detector->architecture(), "yolov8n-linear-sppf");
}

}  // namespace
}  // namespace berth::detect

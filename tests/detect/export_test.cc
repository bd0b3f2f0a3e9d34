// What an exported file declares. tests/detect/parity/compare_onnx.py checks what it computes.
#include "berth/detect/export.h"

#include <gmock/gmock.h>

#include "berth/placement/scope.h"
#include "tests/support/errors.h"
#include "tests/support/onnx_file.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/test_device.h"

namespace berth::detect {
namespace {

using ::testing::ElementsAre;

Model untrained(const std::string& architecture) {
  seed_weights(0);
  Model model{make_detector(architecture, 2), {}, 64};
  model.detector->set_training(false);
  return model;
}

class Export : public ::testing::Test {
  DeviceScope on_{"cpu"};
};

TEST_F(Export, YoloV8HasUltralyticsLayoutAndMetadata) {
  Model model = untrained("yolov8n");
  model.classes = {"猫", "say \"a\\b\"\n"};
  model.imgsz = 320;
  test::OnnxFile file(to_onnx(model));
  EXPECT_THAT(file.ports, ElementsAre("images 1 3 320 320", "output0 1 6 2100"));
  EXPECT_EQ(file.nodes["Conv"], 63);
  EXPECT_EQ(file.nodes["BatchNormalization"], 0);
  EXPECT_EQ(file.metadata["names"], R"({0: "猫", 1: "say \"a\\b\"\u000a"})");
  EXPECT_EQ(file.metadata["imgsz"], "[320, 320]");
  EXPECT_EQ(file.metadata["stride"], "32");
  EXPECT_EQ(file.metadata["task"], "detect");
  EXPECT_EQ(test::OnnxFile(to_onnx(untrained("yolov8n-linear-sppf"))).nodes["Sigmoid"], file.nodes["Sigmoid"] - 1);
  EXPECT_THAT(test::OnnxFile(to_onnx(model, {.height = 50, .width = 96, .batch = 4})).ports,
              ElementsAre("images 4 3 64 96", "output0 4 6 126"));
}

TEST_F(Export, Yolo26HasEitherHead) {
  const Model model = untrained("yolo26n");
  test::OnnxFile with_nms(to_onnx(model));
  EXPECT_THAT(with_nms.ports, ElementsAre("images 1 3 64 64", "output0 1 6 84"));
  model.detector->prefer_nms_free(true);
  test::OnnxFile without(to_onnx(model, {.dynamic = true}));
  EXPECT_THAT(without.ports, ElementsAre("images batch 3 height width", "output0 batch 300 6"));
  EXPECT_EQ(without.metadata["end2end"], "True");
  EXPECT_EQ(without.nodes["Conv"], with_nms.nodes["Conv"]);
}

TEST_F(Export, SsdHasTheSameLayout) {
  Model model = untrained("ssd-mobilenetv2");
  model.imgsz.reset();
  test::OnnxFile file(to_onnx(model));
  EXPECT_THAT(file.ports, ElementsAre("images 1 3 300 300", "output0 1 6 3000"));
  EXPECT_EQ(file.metadata["names"], R"({0: "0", 1: "1"})");
  EXPECT_EQ(file.metadata["resize"], "stretch");
  EXPECT_THAT(test::OnnxFile(to_onnx(model, {.dynamic = true})).ports,
              ElementsAre("images batch 3 height width", "output0 batch 6 anchors"));
}

TEST_F(Export, HasNmsHalfAndOtherOperatorSets) {
  const Model model = untrained("yolov8n");
  test::OnnxFile with_nms(to_onnx(model, {.max_det = 20, .opset = 11, .nms = true}));
  EXPECT_THAT(with_nms.ports, ElementsAre("images 1 3 64 64", "output0 1 20 6"));
  EXPECT_EQ(with_nms.nodes["NonMaxSuppression"], 1);
  EXPECT_THAT(with_nms.metadata["args"], ::testing::HasSubstr("'opset': 11, 'nms': True, 'conf': 0.25, 'iou': 0.7"));

  const std::string half = to_onnx(model, {.half = true});
  EXPECT_LT(half.size(), to_onnx(model).size() * 51 / 100);
  EXPECT_EQ(test::OnnxFile(half).nodes["Cast"], 1 + 6);  // The images, and each level's boxes and scores.
  EXPECT_ERROR(InvalidArgument, to_onnx(model, {.opset = 10}), "opset is 10", "11 to 23");
}

// tests/detect/parity/compare_files.py checks that Ultralytics opens such files.
TEST_F(Export, APtFileHoldsTheWholeModelAndGoesBesideItsWeights) {
  const test::ScratchFolder folder;
  std::vector<std::string> written;
  for (const char* architecture : {"yolov8n-linear-sppf", "yolo11n-cls80", "yolo26n"}) {
    Model model = untrained(architecture);
    model.classes = {"猫", "it's\n"};
    const std::filesystem::path path = save_beside(folder.path() / "best.safetensors", ".pt", to_pt(model));
    written.push_back(path.filename());
    const Model read = load_model(path);
    EXPECT_EQ(read.detector->architecture(), architecture);
    EXPECT_EQ(read.classes, model.classes);
    EXPECT_EQ(read.imgsz, 64);
    const StateDict tensors = read.detector->state_dict();
    for (const auto& [name, tensor] : model.detector->state_dict()) {
      EXPECT_TRUE(tensors.at(name).to_vector() == tensor.to_vector()) << name;
    }
  }
  EXPECT_THAT(written, ElementsAre("best.pt", "best-2.pt", "best-3.pt"));
  EXPECT_ERROR(InvalidArgument, to_pt(untrained("ssd-mobilenetv2")), "this is ssd-mobilenetv2");
}

TEST_F(Export, TheFileDoesNotDependOnTheDevice) {
  const std::string from_cpu = to_onnx(untrained("ssd-mobilenetv2"));
  const DeviceScope on(test::test_device());
  EXPECT_TRUE(to_onnx(untrained("ssd-mobilenetv2")) == from_cpu);
}

TEST_F(Export, NeverOverwritesAndLeavesNothingWhenRefused) {
  const test::ScratchFolder folder;
  const std::filesystem::path path = folder.path() / "model.onnx";
  Model model = untrained("yolov8n");
  EXPECT_ERROR(InvalidArgument, export_onnx(path, model, {.height = 0}), "imgsz is 0");
  EXPECT_ERROR(InvalidArgument, export_onnx(path, model, {.batch = 0}), "batch is 0");
  model.detector->set_training(true);
  EXPECT_ERROR(InvalidArgument, export_onnx(path, model), "evaluation mode");
  model.detector->set_training(false);
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));

  export_onnx(path, model);
  EXPECT_ERROR(FileError, export_onnx(path, model, {.batch = 2}), path.string(), "exists");
  EXPECT_TRUE(test::contents_of(path) == to_onnx(model));
}

}  // namespace
}  // namespace berth::detect

// What a pass over labelled images asks of its device.
#include "berth/detect/validation.h"

#include <gmock/gmock.h>

#include "berth/core/ops/creation.h"
#include "berth/detect/shapes.h"
#include "berth/detect/step.h"
#include "berth/placement/devices.h"
#include "berth/placement/scope.h"
#include "tests/support/errors.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/test_device.h"

namespace berth::detect {
namespace {

TEST(Validation, ReadsOnceABatchAndHearsOfEveryImage) {
  const test::ScratchFolder folder;
  Dataset dataset =
      read_dataset(write_shapes_dataset(folder.path() / "data", {.imgsz = 64, .train_images = 1, .val_images = 5}));
  const EvaluationData data(dataset.images(Split::kVal), {.imgsz = 32, .batch_size = 2});
  const DeviceScope on(test::test_device());
  const std::unique_ptr<Detector> detector = make_detector("yolov8n", 3);
  detector->set_training(false);
  std::vector<int64_t> heard;
  ValidationOptions options{.inference = {.nms = {.conf = 0, .max_det = 4, .multi_label = true}},
                            .gains = DetectionLossOptions(),
                            .found = [&](int64_t image, const std::vector<Detection>& detections) {
                              heard.push_back(image);
                              EXPECT_EQ(detections.size(), 4);
                            }};
  const size_t before = test::counts(current_device()).downloads;
  const Validation result = evaluate(*detector, data, options);
  EXPECT_EQ(test::counts(current_device()).downloads - before, 3 + 1);
  EXPECT_THAT(heard, ::testing::UnorderedElementsAre(0, 1, 2, 3, 4));
  EXPECT_EQ(result.scores.all.images, 5);
  EXPECT_GT(result.scores.seconds_per_image, 0);
  // The confusion matrix has each label once, and an untrained detector makes mistakes in every image.
  int64_t labels = 0;
  for (const auto& [cell, count] : result.confusion.counts) labels += cell.first >= 0 ? count : 0;
  EXPECT_EQ(labels, result.scores.all.boxes);
  EXPECT_EQ(result.worst.size(), 5);
  EXPECT_THAT(result.losses, ::testing::AllOf(::testing::SizeIs(3), ::testing::Each(::testing::Gt(0))));

  // Labels are matched on another thread, whose errors still arrive.
  options.single_cls = true;
  EXPECT_ERROR(InvalidArgument, evaluate(*detector, data, options), "MapEvaluator", "expected 0 to 0");
}

TEST(Validation, TakesNoMoreMemoryThanATrainingStep) {
  constexpr int kBatch = 16;
  for (const auto& [name, imgsz, validated] : {std::tuple("yolov8n", 640, 672), {"ssd-mobilenetv2", 300, 300}}) {
    for (const int classes : {80, 800}) {
      const Device device = dry_run_device(Device("cpu"));
      const DeviceScope on(device);
      const std::unique_ptr<Detector> detector = make_detector(name, classes);
      const optim::Sgd optimizer(detector->parameters(), {.step = step_options(DType::kBFloat16)});
      const BoxLabels labels{empty({128, 4}), empty({128}, DType::kInt32), empty({kBatch + 1}, DType::kInt32)};
      accumulate_gradients(*detector, optimizer, {empty({kBatch, imgsz, imgsz, 3}, DType::kBFloat16), labels});
      const size_t training = get_memory_info(device).peak_reserved;

      release_cached_memory(device);
      reset_memory_stats(device);
      detector->set_training(false);
      const Tensor images = empty({kBatch, validated, validated, 3}, DType::kBFloat16);
      const DecodedDetections decoded = detector->evaluate(images, labels, {}).decoded;
      non_maximum_suppression(decoded, kValidationNms);
      EXPECT_LE(get_memory_info(device).peak_reserved, training) << name << " with " << classes << " classes";
    }
  }
}

TEST(Validation, HalvesTheBatchesOfManyClasses) {
  const test::ScratchFolder folder;
  Dataset dataset = read_dataset(write_shapes_dataset(folder.path() / "data", {.train_images = 1, .val_images = 5}));
  const EvaluationData data(dataset.images(Split::kVal), {.imgsz = 128, .batch_size = 4, .margin = kValidationMargin});
  const Device device("cpu");
  const DeviceScope on(device);
  const std::unique_ptr<Detector> detector = make_detector("yolov8n", 4000);
  const optim::Sgd optimizer(detector->parameters(), {.step = step_options(DType::kFloat32)});
  reset_memory_stats(device);
  accumulate_gradients(
      *detector, optimizer,
      {zeros({4, 128, 128, 3}), {zeros({1, 4}), zeros({1}, DType::kInt32), zeros({5}, DType::kInt32)}});
  const size_t training = get_memory_info(device).peak;

  detector->set_training(false);
  const InferenceOptions inference{.nms = {.conf = 0, .max_det = 1}};
  std::map<int64_t, Box> whole;
  predict(*detector, data, inference,
          [&](int64_t image, const std::vector<Detection>& found) { whole[image] = found.at(0).box; });
  reset_memory_stats(device);
  std::map<int64_t, Box> halved;
  const auto found = [&](int64_t image, const std::vector<Detection>& all) { halved[image] = all.at(0).box; };
  const Validation result = evaluate(*detector, data, {inference, DetectionLossOptions(), false, found});
  EXPECT_EQ(result.scores.all.images, 5);
  EXPECT_LE(get_memory_info(device).peak, training);
  EXPECT_TRUE(halved == whole);

  // The losses are those of the whole batches.
  std::vector<float> expected(3);
  for (auto batches = data.batches(0); auto batch = batches.next();) {
    TrainingBatch labelled{batch->size, batch->height, batch->width, batch->pixels, {}, {}, {0}};
    for (int i = 0; i < batch->size; ++i) {
      for (const Label& label : data.images()[batch->indices[i]].labels) {
        const Box box = batch->letterboxes[i].to_canvas(label.box);
        labelled.boxes.insert(labelled.boxes.end(), {box.x0, box.y0, box.x1, box.y1});
        labelled.classes.push_back(label.class_id);
      }
      labelled.offsets.push_back(static_cast<int32_t>(labelled.classes.size()));
    }
    const auto [images, labels] = upload(labelled, DType::kFloat32);
    const std::vector<float> losses = detector->evaluate(images, labels, {}).losses.to_vector();
    for (size_t i = 0; i < 3; ++i) expected[i] += losses[i] * static_cast<float>(batch->size) / 5;
  }
  for (size_t i = 0; i < 3; ++i) EXPECT_NEAR(result.losses.at(i), expected[i], 1e-5 * expected[i]);
}

}  // namespace
}  // namespace berth::detect

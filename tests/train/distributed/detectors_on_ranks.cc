// The detectors' losses are divided by sums over the whole batch, which no rank has alone.
#include "berth/detect/shapes.h"
#include "berth/detect/step.h"
#include "berth/detect/validation.h"
#include "berth/train/data_parallel.h"
#include "tests/support/scratch_folder.h"
#include "tests/train/distributed/this_world.h"

namespace berth::test {
namespace {

using detect::TrainingBatch;

constexpr int kSide = 64;
constexpr int kClasses = 3;

// Image i has i % 4 boxes, so that the shards' sums differ, and some are zero.
TrainingBatch images_between(int64_t begin, int64_t end) {
  TrainingBatch batch{.size = static_cast<int>(end - begin), .height = kSide, .width = kSide, .offsets = {0}};
  for (int64_t image = begin; image < end; ++image) {
    Random random(image);
    for (int i = 0; i < kSide * kSide * 3; ++i) batch.pixels.push_back(static_cast<uint8_t>(random.uniform(0, 255)));
    for (int box = 0; box < image % 4; ++box) {
      batch.boxes.insert(batch.boxes.end(), {random.uniform(0, 20), random.uniform(0, 20), random.uniform(35, kSide),
                                             random.uniform(35, kSide)});
      batch.classes.push_back(box % kClasses);
    }
    batch.offsets.push_back(static_cast<int32_t>(batch.classes.size()));
  }
  return batch;
}

TEST(Ranks, GiveTheWholeBatchsGradientsOfBothDetectors) {
  for (const char* architecture : {"yolov8n", "ssd-mobilenetv2"}) {
    const auto shared = detect::make_detector(architecture, kClasses);
    const auto alone = detect::make_detector(architecture, kClasses);
    optim::Sgd optimizer(shared->parameters(), {});
    const optim::Sgd own_optimizer(alone->parameters(), {});
    const DataParallel parallel(world(), *shared, optimizer);
    alone->load_state_dict(shared->state_dict());
    shared->set_training(false);
    alone->set_training(false);

    detect::TrainingStep step(*shared, optimizer, {});
    double worst = 0;
    for (const auto& [first, size] : {std::pair(0, 7), {3, 1}}) {
      optimizer.zero_grad();
      own_optimizer.zero_grad();
      const auto [begin, end] = own_part(size);
      const Tensor losses =
          step(upload(images_between(first + begin, first + end), DType::kUInt8), size, /*updates=*/false);
      const Tensor expected =
          accumulate_gradients(*alone, own_optimizer, upload(images_between(first, first + size), DType::kFloat32));
      EXPECT_LT(relative_error(losses, expected), 1e-5) << architecture;
      worst = std::max(worst, expect_same_gradients(*shared, *alone));
    }
    if (world().rank() == 0) std::cout << architecture << ": the worst gradient is off by " << worst << '\n';
  }
}

TEST(Ranks, ShareOneImageCache) {
  constexpr int kImages = 8;
  constexpr int64_t kBytes = int64_t{kImages} * kSide * kSide * 3;
  const ScratchFolder folder;
  const auto images =
      detect::read_dataset(
          detect::write_shapes_dataset(folder.path(), {.imgsz = kSide, .train_images = kImages, .val_images = 1}))
          .images(detect::Split::kTrain);
  const int64_t share = kBytes / world().size();
  const int64_t one_is_short = world().rank() == 1 ? share - 1 : kBytes;
  EXPECT_FALSE(detect::TrainingData(images, {.imgsz = kSide, .cache_bytes = one_is_short}, world()).cached());

  const detect::TrainingData shared(images, {.imgsz = kSide, .cache_bytes = share}, world());
  EXPECT_EQ(shared.cache_bytes(), share);
  const auto expected = detect::TrainingData(images, {.imgsz = kSide}).epoch({}).next()->pixels;
  // Only the last rank reads any file.
  if (world().rank() == world().size() - 1) shared.epoch({.epoch = 1}).next();
  for (const detect::LabelledImage& image : images) std::filesystem::remove(image.path);
  world().barrier();
  EXPECT_TRUE(shared.epoch({}).next()->pixels == expected);
}

// Five images in batches of four leave all ranks but the first without a part of the last batch.
TEST(Ranks, GiveTheValidationLossesOfWholeBatches) {
  const ScratchFolder folder;
  const auto images = detect::read_dataset(detect::write_shapes_dataset(
                                               folder.path(), {.imgsz = kSide, .train_images = 1, .val_images = 5}))
                          .images(detect::Split::kVal);
  for (const char* architecture : {"yolov8n", "ssd-mobilenetv2"}) {
    seed_weights(0);
    const auto detector = detect::make_detector(architecture, kClasses);
    detector->set_training(false);
    const auto losses_on = [&](const World& ranks) {
      const detect::EvaluationData data(
          images, {.imgsz = kSide, .batch_size = 4, .shard = ranks.rank(), .shards = ranks.size()});
      return evaluate(*detector, data, {.gains = detector->traits().gains}, ranks).losses;
    };
    const std::vector<float> expected = losses_on(World());
    const std::vector<float> losses = losses_on(world());
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_NEAR(losses.at(i), expected[i], 1e-5 * expected[i]) << architecture;
  }
}

}  // namespace
}  // namespace berth::test

#include <gtest/gtest.h>

#include <cmath>
#include <fstream>
#include <map>

#include "berth/core/ops/creation.h"
#include "berth/core/ops/nms.h"
#include "berth/core/random.h"
#include "berth/detect/metrics.h"
#include "berth/host/error.h"
#include "berth/placement/scope.h"
#include "tests/support/errors.h"

namespace berth::detect {
namespace {

using Found = std::vector<std::pair<int32_t, float>>;

// The classes and scores of one image's detections.
Found suppress(const std::vector<float>& boxes, const std::vector<float>& scores, const NmsOptions& options) {
  const int64_t anchors = std::ssize(boxes) / 4;
  const KeptDetections kept = non_maximum_suppression(
      {constant(boxes, {1, anchors, 4}), constant(scores, {1, anchors, std::ssize(scores) / anchors})}, options);
  const std::vector<float> rows = kept.rows.to_vector();
  Found found(kept.counts.item());
  for (size_t i = 0; i < found.size(); ++i) found[i] = {rows[6 * i + 5], rows[6 * i + 4]};
  return found;
}

TEST(Nms, SuppressesWithinAClassOnly) {
  const std::vector<float> boxes = {0, 0, 10, 10, 0, 0, 10, 9, 0, 0, 10, 8, 20, 20, 30, 30};
  const std::vector<float> scores = {0.8F, 0.7F, 0.9F, 0.1F, 0.3F, 0.6F, 0.25F, 0.2F};
  const auto run = [&](const NmsOptions& options) { return suppress(boxes, scores, options); };
  EXPECT_EQ(run({}), (Found{{0, 0.9F}, {1, 0.6F}}));
  EXPECT_EQ(run({.multi_label = true}), (Found{{0, 0.9F}, {1, 0.7F}}));
  EXPECT_EQ(run({.iou = 0.95F}), (Found{{0, 0.9F}, {0, 0.8F}, {1, 0.6F}}));
  EXPECT_EQ(run({.conf = 0.2F}), (Found{{0, 0.9F}, {1, 0.6F}, {0, 0.25F}}));
  EXPECT_EQ(run({.max_det = 1}), (Found{{0, 0.9F}}));
  EXPECT_EQ(run({.agnostic = true}), (Found{{0, 0.9F}}));
  EXPECT_EQ(run({.classes = {1}}), (Found{{1, 0.6F}}));
}

TEST(Nms, TakesTheBestCandidatesOfAFlood) {
  constexpr int kAnchors = 20;
  constexpr int kClasses = 5000;
  std::vector<float> boxes;
  for (float x = 0; boxes.size() < 4 * kAnchors; x += 2) boxes.insert(boxes.end(), {x, 0, x + 1, 1});
  std::vector<float> scores(kAnchors * kClasses);
  Random random(0);
  for (float& score : scores) score = random.uniform();
  const Found found = suppress(boxes, scores, {.conf = 0, .max_det = 1'000'000, .multi_label = true});
  ASSERT_EQ(found.size(), kMaxNmsCandidates);
  std::sort(scores.rbegin(), scores.rend());
  for (size_t i = 0; i < found.size(); ++i) ASSERT_EQ(found[i].second, scores[i]);
}

TEST(Nms, RefusesBadShapesAndOptions) {
  const Tensor boxes = zeros({1, 3, 4});
  const Tensor scores = zeros({1, 3, 2});
  EXPECT_ERROR(InvalidArgument, non_maximum_suppression({boxes, zeros({1, 2, 2})}), "boxes is float32 [1, 3, 4]");
  EXPECT_ERROR(InvalidArgument, non_maximum_suppression({boxes, zeros({3, 2})}), "[N, anchors, classes]");
  EXPECT_ERROR(InvalidArgument, non_maximum_suppression({boxes, {}}), "scores is an undefined tensor");
  EXPECT_ERROR(InvalidArgument, non_maximum_suppression({boxes, scores}, {.conf = 25}), "conf is 25");
  EXPECT_ERROR(InvalidArgument, non_maximum_suppression({boxes, scores}, {.classes = {2}}), "has 2", "0 to 1");
}

TEST(Map, MatchesPycocotools) {
  std::ifstream golden(BERTH_SOURCE_DIR "/tests/detect/golden/map.txt");
  // The images are added backwards, which must not matter.
  std::map<int, std::pair<std::vector<Detection>, std::vector<Label>>, std::greater<>> images;
  int compared = 0;
  std::string tag;
  for (int number = 0, class_id = 0; golden >> tag >> number >> class_id;) {
    if (tag != "score") {
      Box box;
      float last = 0;
      golden >> box.x0 >> box.y0 >> box.x1 >> box.y1 >> last;
      if (tag == "found") images[number].first.push_back({box, class_id, last});
      if (tag == "label") images[number].second.push_back({box, class_id, last != 0});
      continue;
    }
    MapEvaluator evaluator(5, number);
    for (const auto& [image, boxes] : images) evaluator.add(image, boxes.first, boxes.second);
    const Score score = class_id < 0 ? evaluator.scores().all : evaluator.scores().classes[class_id];
    const auto& [small, medium, large] = score.map_by_size;
    for (const double value : {score.map50, score.map75, score.map50_95, small, medium, large, score.best_f1}) {
      double expected = 0;
      golden >> expected;
      EXPECT_NEAR(std::isnan(value) ? -1 : value, expected, 1e-9) << "class " << class_id << ", max_det " << number;
    }
    ++compared;
  }
  EXPECT_EQ(compared, 10);
}

TEST(Map, PrecisionAndRecallShareOneThreshold) {
  const Box first{0, 0, 10, 10};
  const Box second{20, 0, 30, 10};
  const Box wrong{50, 50, 60, 60};
  MapEvaluator evaluator(2);
  // Alone, class 0 would be cut above 0.5, and class 1 below 0.2.
  evaluator.add(
      0,
      std::vector<Detection>{{first, 0, 0.9F}, {wrong, 0, 0.5F}, {first, 1, 0.3F}, {second, 1, 0.2F}, {wrong, 1, 0.1F}},
      std::vector<Label>{{first, 0}, {first, 1}, {second, 1}});
  const Scores scores = evaluator.scores();
  EXPECT_EQ(scores.classes[0].precision, 0.5);
  EXPECT_EQ(scores.all.precision, 0.75);
  EXPECT_EQ(scores.all.recall, 1);
  // Each is the middle of the thresholds that keep the same detections.
  EXPECT_EQ(scores.all.best_conf, 0.149);
  EXPECT_EQ(scores.classes[0].best_conf, 0.699);
  EXPECT_EQ(scores.classes[0].best_f1, 1);
  EXPECT_DOUBLE_EQ(scores.all.f1, (2.0 / 3 + 1) / 2);
  EXPECT_FLOAT_EQ(scores.all.f1_by_conf.at(149), scores.all.f1);
  // As in prediction, a detection lies above the threshold, and not on it.
  EXPECT_EQ(scores.classes[1].recall_by_conf.at(29), 0.5F);
  EXPECT_EQ(scores.classes[1].recall_by_conf.at(30), 0);
}

TEST(Map, NamesNoThresholdBelowTheOneThatDetectionsHavePassed) {
  const std::vector<Label> labels{{{0, 0, 10, 10}}};
  MapEvaluator evaluator(1, 300, 0.8F);
  evaluator.add(0, std::vector<Detection>{{labels[0].box, 0, 0.9F}}, labels);
  EXPECT_EQ(evaluator.scores().all.best_conf, 0.849);

  MapEvaluator untrained(1);
  untrained.add(0, std::vector<Detection>{{{50, 50, 60, 60}, 0, 0.01F}}, labels);
  EXPECT_EQ(untrained.scores().all.best_conf, 0.25);
  EXPECT_EQ(untrained.scores().all.precision, 0);
}

TEST(Map, CountsAndIgnoresDifficultObjects) {
  const Box first{0, 0, 10, 10};
  const Box second{20, 0, 30, 10};
  MapEvaluator evaluator(2);
  evaluator.add(0, std::vector<Detection>{{second, 0, 0.9F}, {first, 0, 0.8F}, {first, 0, 0.1F}},
                std::vector<Label>{{first}, {.box = second, .difficult = true}});
  evaluator.add(1, {}, std::vector<Label>{{first}});
  evaluator.add(2, {}, {});
  const Scores scores = evaluator.scores();
  EXPECT_EQ(scores.all.images, 3);
  EXPECT_EQ(scores.all.boxes, 2);
  EXPECT_EQ(scores.classes[0].images, 2);
  EXPECT_EQ(scores.classes[1].boxes, 0);
  EXPECT_NEAR(scores.all.map50_95, 51.0 / 101, 1e-12);
  EXPECT_EQ(scores.all.precision, 1);
  EXPECT_EQ(scores.all.recall, 0.5);
  EXPECT_EQ(MapEvaluator(1).scores().all.map50, 0);
  EXPECT_THROW(evaluator.add(3, std::vector<Detection>{{first, 2, 0.5F}}, {}), InvalidArgument);
}

}  // namespace
}  // namespace berth::detect

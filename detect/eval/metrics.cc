#include "berth/detect/metrics.h"

#include <fmt/core.h>

#include <numeric>
#include <tuple>

#include "berth/host/error.h"
#include "berth/host/thread_pool.h"
#include "berth/train/loader.h"
#include "detect/eval/matching.h"

namespace berth::detect {
namespace {

constexpr int kRecallSteps = 101;
constexpr int kIouStepOf75 = 5;
constexpr int kConfSteps = 1001;
constexpr int kConfStepsPerClassPoint = 10;

// It rounds as NumPy's linspace does, which decides the cases that fall exactly on a step.
constexpr double recall_step(int step) { return step * 0.01; }
constexpr double conf_at(int step) { return step / (kConfSteps - 1.0); }

// The number of thresholds that a score lies above. It compares in float32, as prediction does.
int steps_below(float score) {
  const auto nearest = static_cast<int>(std::lround(std::clamp(score, 0.0F, 1.0F) * (kConfSteps - 1)));
  return score > static_cast<float>(conf_at(nearest)) ? nearest + 1 : nearest;
}

// The precision at each step of recall. `precisions` holds that at each true positive in turn.
std::vector<double> precision_curve(std::vector<double> precisions, int64_t boxes) {
  for (int64_t i = std::ssize(precisions) - 2; i >= 0; --i) precisions[i] = std::max(precisions[i], precisions[i + 1]);
  std::vector<double> curve(kRecallSteps);
  size_t i = 0;
  for (int step = 0; step < kRecallSteps; ++step) {
    while (i < precisions.size() && static_cast<double>(i + 1) / boxes < recall_step(step)) ++i;
    if (i < precisions.size()) curve[step] = precisions[i];
  }
  return curve;
}

// One class's detections above a threshold, at IoU 0.5.
struct Counts {
  void add(const auto& outcome) {
    right += outcome.matched[0] & 1;
    all += ~outcome.ignored[0] & 1;
  }
  double precision(bool finds_any) const { return all > 0 ? right / all : finds_any ? 1 : 0; }
  double recall(int64_t boxes) const { return right / static_cast<double>(boxes); }
  double f1(int64_t boxes) const { return 2 * right / (all + static_cast<double>(boxes)); }

  double right = 0;
  double all = 0;
};

// Precision, recall and F1 at each of kConfSteps.
struct ConfCurves {
  // Adds the other's curves to a mean of `count`.
  void add(const ConfCurves& other, int64_t count) {
    for (const auto curve : {&ConfCurves::precision, &ConfCurves::recall, &ConfCurves::f1}) {
      (this->*curve).resize(kConfSteps);
      for (int step = 0; step < kConfSteps; ++step) (this->*curve)[step] += (other.*curve)[step] / count;
    }
  }

  // Sets best_conf, which is at least `lowest`, and best_f1.
  void find_best(Score& score, float lowest) const {
    const auto first = std::max_element(f1.begin() + steps_below(lowest), f1.end());
    const auto end = std::find_if(first, f1.end(), [first](double value) { return value != *first; });
    score.best_f1 = *first;
    score.best_conf = *first > 0 ? conf_at(static_cast<int>(first - f1.begin() + (end - first - 1) / 2))
                                 : conf_at(steps_below(std::max(ConfusionMatrix::kConf, lowest)));
  }

  void copy_to(Score& score, int stride) const {
    for (int step = 0; step < kConfSteps; step += stride) {
      score.precision_by_conf.push_back(static_cast<float>(precision[step]));
      score.recall_by_conf.push_back(static_cast<float>(recall[step]));
      score.f1_by_conf.push_back(static_cast<float>(f1[step]));
    }
  }

  std::vector<double> precision;
  std::vector<double> recall;
  std::vector<double> f1;
};

// The mean over the classes that have boxes of that size.
double mean_map_of_size(std::span<const Score> classes, size_t size) {
  double sum = 0;
  int64_t count = 0;
  for (const Score& score : classes) {
    if (std::isnan(score.map_by_size[size])) continue;
    sum += score.map_by_size[size];
    ++count;
  }
  return count > 0 ? sum / count : NAN;
}

}  // namespace

struct MapEvaluator::ClassScore {
  Score score;
  ConfCurves curves;
};

MapEvaluator::MapEvaluator(int classes, int max_det, float conf) : max_det_(max_det), conf_(conf) {
  if (classes < 1 || max_det < 1 || !(conf >= 0 && conf <= 1)) {
    throw InvalidArgument(fmt::format(
        "MapEvaluator: classes is {}, max_det is {} and conf is {}; expected at least 1, at least 1 and 0 to 1",
        classes, max_det, conf));
  }
  classes_.resize(classes);
}

void MapEvaluator::add(int64_t image, std::span<const Detection> detections, std::span<const Label> labels) {
  const auto check_class = [&](int32_t class_id) {
    if (class_id < 0 || class_id >= std::ssize(classes_)) {
      throw InvalidArgument(
          fmt::format("MapEvaluator: image {} has class {}, expected 0 to {}", image, class_id, classes_.size() - 1));
    }
  };
  for (const Label& label : labels) check_class(label.class_id);
  for (const Detection& detection : detections) {
    check_class(detection.class_id);
    if (std::isnan(detection.score))
      throw InvalidArgument(fmt::format("MapEvaluator: image {} has a NaN score", image));
  }

  ++images_;
  std::vector<Detection> found(detections.begin(), detections.end());
  std::vector<Label> wanted(labels.begin(), labels.end());
  for_each_class(found, wanted, [&](int32_t class_id, std::span<const Detection> ranked, std::span<const Label> own) {
    ClassRecord& record = classes_[class_id];
    const int64_t boxes_before = record.boxes[0];
    for (size_t range = 0; range < kAreaRangeCount; ++range) {
      record.boxes[range] += std::ranges::count_if(own, [range](const Label& each) { return counts_in(range, each); });
    }
    record.images += record.boxes[0] > boxes_before ? 1 : 0;
    Matcher matcher(own);
    for (const Detection& detection : ranked.first(std::min<size_t>(ranked.size(), max_det_))) {
      const Matcher::Result result = matcher.match(detection.box);
      record.outcomes.push_back({image, detection.score, result.matched, result.ignored});
    }
  });
}

MapEvaluator::ClassScore MapEvaluator::score_class(ClassRecord record) const {
  Score score{.images = record.images, .boxes = record.boxes[0]};
  if (score.boxes == 0) return {score};
  std::stable_sort(record.outcomes.begin(), record.outcomes.end(), [](const Outcome& a, const Outcome& b) {
    return std::tie(b.score, a.image) < std::tie(a.score, b.image);
  });
  for (size_t range = 0; range < kAreaRangeCount; ++range) {
    if (record.boxes[range] == 0) continue;
    double& map = range == 0 ? score.map50_95 : score.map_by_size[range - 1];
    map = 0;
    for (int step = 0; step < kIouSteps; ++step) {
      std::vector<double> precisions;
      int64_t counted = 0;
      for (const Outcome& outcome : record.outcomes) {
        counted += ~outcome.ignored[range] >> step & 1;
        if ((outcome.matched[range] >> step & 1) != 0) precisions.push_back((precisions.size() + 1.0) / counted);
      }
      const std::vector<double> curve = precision_curve(precisions, record.boxes[range]);
      const double average = std::accumulate(curve.begin(), curve.end(), 0.0) / kRecallSteps;
      map += average / kIouSteps;
      if (range == 0 && step == kIouStepOf75) score.map75 = average;
      if (range > 0 || step > 0) continue;
      score.map50 = average;
      score.curve.assign(curve.begin(), curve.end());
    }
  }

  const std::vector<double> zeros(kConfSteps);
  ConfCurves curves{zeros, zeros, zeros};
  Counts counts;
  auto next = record.outcomes.begin();
  for (int step = kConfSteps - 1; step >= 0; --step) {
    while (next != record.outcomes.end() && next->score > static_cast<float>(conf_at(step))) counts.add(*next++);
    curves.precision[step] = counts.precision(!record.outcomes.empty());
    curves.recall[step] = counts.recall(score.boxes);
    curves.f1[step] = counts.f1(score.boxes);
  }
  curves.find_best(score, conf_);
  return {score, curves};
}

Scores MapEvaluator::scores() const {
  Scores scores{.all = {.images = images_}};
  Score& all = scores.all;
  const int64_t present = std::ranges::count_if(classes_, [](const ClassRecord& each) { return each.boxes[0] > 0; });
  const int threads = static_cast<int>(std::min<int64_t>(num_threads(), present));
  // Far enough ahead that one large class holds up no other.
  Loader<ClassScore> scored(std::ssize(classes_), [this](int64_t id) { return score_class(classes_[id]); },
                            {.workers = threads > 1 ? threads : 0, .prefetch = 1024});
  ConfCurves mean{.f1 = std::vector<double>(kConfSteps)};
  while (std::optional<ClassScore> next = scored.next()) {
    Score& score = scores.classes.emplace_back(std::move(next->score));
    if (score.boxes == 0) continue;
    mean.add(next->curves, present);
    if (present <= kMaxClassesWithCurves) next->curves.copy_to(score, kConfStepsPerClassPoint);
  }
  mean.find_best(all, conf_);
  if (present > 0) mean.copy_to(all, 1);

  for (size_t id = 0; id < classes_.size(); ++id) {
    Score& score = scores.classes[id];
    if (score.boxes == 0) continue;
    Counts counts;
    for (const Outcome& outcome : classes_[id].outcomes) {
      if (outcome.score > static_cast<float>(all.best_conf)) counts.add(outcome);
    }
    score.precision = counts.precision(all.best_f1 > 0 && !classes_[id].outcomes.empty());
    score.recall = counts.recall(score.boxes);
    score.f1 = counts.f1(score.boxes);
    all.boxes += score.boxes;
    for (const auto field :
         {&Score::map50, &Score::map75, &Score::map50_95, &Score::precision, &Score::recall, &Score::f1}) {
      all.*field += score.*field / present;
    }
    all.curve.resize(kRecallSteps);
    for (int step = 0; step < kRecallSteps; ++step) all.curve[step] += score.curve[step] / present;
  }
  for (size_t size = 0; size < kObjectSizes.size(); ++size)
    all.map_by_size[size] = mean_map_of_size(scores.classes, size);
  return scores;
}

}  // namespace berth::detect

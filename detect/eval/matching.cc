#include "detect/eval/matching.h"

namespace berth::detect {
namespace {

// It rounds as NumPy's linspace does, which decides the cases that fall exactly on a step.
constexpr double iou_threshold(int step) { return step * ((0.95 - 0.5) / (kIouSteps - 1)) + 0.5; }

double area(const Box& box) { return (double{box.x1} - box.x0) * (double{box.y1} - box.y0); }

bool is_in(size_t range, const Box& box) {
  return area(box) >= kAreaRanges[range].first && area(box) <= kAreaRanges[range].second;
}

// For a detection that matched no label of its class. It takes a free label of another class, if it lies on one.
Match explain(const Detection& detection, std::span<const Label> labels, std::vector<bool>& taken) {
  Match match{Match::Kind::kUnlabelled, detection};
  size_t best = labels.size();
  double best_iou = Match::kIou;
  for (size_t i = 0; i < labels.size(); ++i) {
    const double iou = overlap(detection.box, labels[i]);
    if (iou >= Match::kUnlabelledIou) match.kind = Match::Kind::kFalse;
    if (iou < best_iou || taken[i] || !counts_in(0, labels[i])) continue;
    best = i;
    best_iou = iou;
  }
  if (best == labels.size()) return match;
  taken[best] = true;
  return {Match::Kind::kWrongClass, detection, labels[best]};
}

}  // namespace

double overlap(const Box& found, const Label& label) {
  const Box& box = label.box;
  const double width = double{std::min(found.x1, box.x1)} - std::max(found.x0, box.x0);
  const double height = double{std::min(found.y1, box.y1)} - std::max(found.y0, box.y0);
  if (width <= 0 || height <= 0) return 0;
  return width * height / (label.crowd ? area(found) : area(found) + area(box) - width * height);
}

bool counts_in(size_t range, const Label& label) {
  return !label.crowd && !label.difficult && (range == 0 || is_in(range, label.box));
}

const Label* Matcher::best_label(size_t range, int step, bool counts) const {
  const Label* best = nullptr;
  double best_iou = iou_threshold(step);
  for (const auto& [i, iou] : near_) {
    const Label& label = labels_[i];
    const bool is_taken = (taken_[i][range] >> step & 1) != 0 && !label.crowd;
    if (iou < best_iou || is_taken || counts_in(range, label) != counts) continue;
    best = &label;
    best_iou = iou;
  }
  return best;
}

Matcher::Result Matcher::match(const Box& found) {
  near_.clear();
  for (size_t i = 0; i < labels_.size(); ++i) {
    const double iou = overlap(found, labels_[i]);
    if (iou >= iou_threshold(0)) near_.emplace_back(i, iou);
  }
  Result result;
  for (size_t range = 0; range < kAreaRangeCount; ++range) {
    for (int step = 0; step < kIouSteps && !near_.empty(); ++step) {
      const Label* wanted = best_label(range, step, true);
      const Label* best = wanted != nullptr ? wanted : best_label(range, step, false);
      if (best == nullptr) continue;
      taken_[best - labels_.data()][range] |= 1 << step;
      (wanted != nullptr ? result.matched : result.ignored)[range] |= 1 << step;
      if (range == 0 && step == 0) result.label = wanted;
    }
    // A false detection counts only among the objects of its own size.
    if (range > 0 && !is_in(range, found)) result.ignored[range] = ~result.matched[range];
  }
  return result;
}

std::vector<Match> match_detections(std::span<const Detection> detections, std::span<const Label> labels, float conf) {
  std::vector<Detection> found;
  std::ranges::copy_if(detections, std::back_inserter(found), [conf](const auto& each) { return each.score > conf; });
  std::vector<Label> wanted(labels.begin(), labels.end());
  std::vector<bool> taken(wanted.size());
  std::vector<Match> matches;
  std::vector<Detection> unmatched;
  for_each_class(found, wanted, [&](int32_t /*id*/, std::span<const Detection> ranked, std::span<const Label> own) {
    Matcher matcher(own);
    for (const Detection& detection : ranked) {
      const Matcher::Result result = matcher.match(detection.box);
      if (result.label != nullptr) {
        taken[result.label - wanted.data()] = true;
        matches.push_back({Match::Kind::kCorrect, detection, *result.label});
      } else if ((result.ignored[0] & 1) == 0) {
        unmatched.push_back(detection);
      }
    }
  });
  std::ranges::stable_sort(unmatched, std::greater(), &Detection::score);
  for (const Detection& detection : unmatched) matches.push_back(explain(detection, wanted, taken));
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!taken[i] && counts_in(0, wanted[i])) matches.push_back({Match::Kind::kMissed, {}, wanted[i]});
  }
  return matches;
}

void ConfusionMatrix::add(std::span<const Match> matches) {
  for (const auto& [kind, detection, label] : matches) {
    const bool has_label = kind != Match::Kind::kFalse && kind != Match::Kind::kUnlabelled;
    const int32_t predicted = kind == Match::Kind::kMissed ? kBackground : detection.class_id;
    ++counts[{has_label ? label.class_id : kBackground, predicted}];
  }
}

}  // namespace berth::detect

// Matches one image's detections with its labels, as pycocotools does.
#pragma once

#include "berth/detect/metrics.h"

namespace berth::detect {

inline constexpr int kIouSteps = 10;  // 0.5, 0.55, ... 0.95

// Ranges of area. The first holds all objects, and the others are kObjectSizes. Both ends belong to a range.
inline constexpr std::pair<double, double> kAreaRanges[] = {
    {0, INFINITY}, {0, 32 * 32}, {32 * 32, 96 * 96}, {96 * 96, INFINITY}};
inline constexpr size_t kAreaRangeCount = std::size(kAreaRanges);

// The IoU, or for a crowd the part of the detection that lies inside it.
double overlap(const Box& found, const Label& label);

// Whether a label of this range of area is asked for. A detection of any other label is neither right nor wrong.
bool counts_in(size_t range, const Label& label);

// Takes the detections of one class, best first.
class Matcher {
 public:
  // For each range of area, a bit for each IoU threshold.
  using Bits = std::array<uint16_t, kAreaRangeCount>;
  struct Result {
    Bits matched{};
    Bits ignored{};
    const Label* label = nullptr;  // The one that it matched at IoU 0.5, among objects of all sizes.
  };

  explicit Matcher(std::span<const Label> labels) : labels_(labels), taken_(labels.size()) {}

  Result match(const Box& found);

 private:
  // The free label that the detection overlaps most, or null. Of equal overlaps, the later label wins.
  const Label* best_label(size_t range, int step, bool counts) const;

  std::span<const Label> labels_;
  std::vector<Bits> taken_;
  std::vector<std::pair<size_t, double>> near_;  // The labels that the latest detection could match, and their IoUs.
};

// Sorts both lists by class, with a class's best detections first, and calls visit(class, detections, labels) for each
// class that either has.
template <class Visit>
void for_each_class(std::vector<Detection>& detections, std::vector<Label>& labels, const Visit& visit) {
  std::ranges::stable_sort(detections, {}, [](const Detection& each) { return std::pair(each.class_id, -each.score); });
  std::ranges::stable_sort(labels, {}, &Label::class_id);
  auto found = detections.cbegin();
  auto wanted = labels.cbegin();
  while (found != detections.cend() || wanted != labels.cend()) {
    const int32_t id = std::min(found != detections.cend() ? found->class_id : INT32_MAX,
                                wanted != labels.cend() ? wanted->class_id : INT32_MAX);
    const auto is_other = [id](const auto& item) { return item.class_id != id; };
    const std::span<const Detection> class_detections(found, std::find_if(found, detections.cend(), is_other));
    const std::span<const Label> class_labels(wanted, std::find_if(wanted, labels.cend(), is_other));
    visit(id, class_detections, class_labels);
    found += std::ssize(class_detections);
    wanted += std::ssize(class_labels);
  }
}

}  // namespace berth::detect

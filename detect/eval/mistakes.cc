#include "detect/eval/mistakes.h"

#include "detect/eval/matching.h"

namespace berth::detect {
namespace {

constexpr int64_t kExamples = 8;
constexpr size_t kWorstImages = 8;
constexpr size_t kListedUnlabelled = 200;

}  // namespace

void find_mistakes(Validation& validation, std::span<const std::vector<Detection>> found,
                   std::span<const LabelledImage> images) {
  const auto conf = static_cast<float>(validation.scores.all.best_conf);
  std::vector<Validation::Unlabelled> unlabelled;
  std::vector<std::pair<int64_t, int64_t>> mistakes;  // Their number, and the image.
  for (int64_t image = 0; image < std::ssize(images); ++image) {
    const std::vector<Match> matches = match_detections(found[image], images[image].labels, conf);
    validation.confusion.add(matches);
    const int64_t wrong = std::ssize(matches) - std::ranges::count(matches, Match::Kind::kCorrect, &Match::kind);
    if (wrong > 0) mistakes.emplace_back(wrong, image);
    for (const Match& match : matches) {
      if (match.kind == Match::Kind::kUnlabelled) unlabelled.push_back({image, match.detection});
    }
  }
  validation.unlabelled_count = std::ssize(unlabelled);
  std::ranges::stable_sort(unlabelled, std::greater(), [](const auto& each) { return each.detection.score; });
  for (const Validation::Unlabelled& next : unlabelled) {
    if (validation.unlabelled.size() == kListedUnlabelled) break;
    const auto is_same_object = [&next](const Validation::Unlabelled& listed) {
      return listed.image == next.image && overlap(next.detection.box, {listed.detection.box}) >= Match::kIou;
    };
    if (std::ranges::none_of(validation.unlabelled, is_same_object)) validation.unlabelled.push_back(next);
  }

  const auto example_of = [&](int64_t image) {
    Validation::Example example{image};
    std::ranges::copy_if(found[image], std::back_inserter(example.detections),
                         [conf](const Detection& detection) { return detection.score > conf; });
    return example;
  };
  for (const int64_t image : spread_over(std::ssize(images), kExamples))
    validation.examples.push_back(example_of(image));
  std::ranges::stable_sort(mistakes, std::greater(), &std::pair<int64_t, int64_t>::first);
  mistakes.resize(std::min(mistakes.size(), kWorstImages));
  for (const auto& entry : mistakes) validation.worst.push_back(example_of(entry.second));
}

}  // namespace berth::detect

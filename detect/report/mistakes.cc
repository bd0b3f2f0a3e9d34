#include "detect/report/mistakes.h"

#include <fmt/format.h>

#include <cstring>
#include <ranges>

#include "detect/image/codecs.h"
#include "host/chart.h"
#include "host/html.h"

namespace berth::detect {
namespace {

constexpr int kPictureSide = 720;
constexpr int kCropSide = 170;
constexpr size_t kCrops = 12;
constexpr size_t kMaxMarks = 2000;  // In one picture.
constexpr size_t kMixUpsNamed = 3;

struct MarkStyle {
  const char* css_class;
  const char* colour;
  const char* name;
};

constexpr MarkStyle kCorrect{"correct", "#00c08b", "correct (shaded)"};
constexpr MarkStyle kMissed{"missed", "#2f9bff", "missed (dashed)"};
constexpr MarkStyle kFalse{"wrong", "#ff3b1f", "false detection"};
constexpr MarkStyle kWrongClass{"wrong", "#ffd400", "wrong class"};

// A rectangle of an image, as an SVG picture with boxes on it.
class MarkedPicture {
 public:
  // `window` is in the image's pixels. It is scaled down until it fits a square of `side`.
  MarkedPicture(const LabelledImage& image, const Box& window, int side) {
    const float scale = std::min(static_cast<float>(side) / std::max(window.width(), window.height()), 1.0F);
    const auto scaled = [scale](float length) { return static_cast<int>(std::lround(length * scale)); };
    const ImageSize size{std::max(scaled(image.size.bounds().x1), 1), std::max(scaled(image.size.bounds().y1), 1)};
    const Image whole = read_image(image, size);
    const int left = std::min(scaled(window.x0), size.width - 1);
    const int top = std::min(scaled(window.y0), size.height - 1);
    Image part({std::clamp(scaled(window.width()), 1, size.width - left),
                std::clamp(scaled(window.height()), 1, size.height - top)});
    for (int y = 0; y < part.height(); ++y)
      std::memcpy(part.at(0, y), whole.at(left, top + y), size_t{3} * part.width());

    placement_ = {image.size, size, size};
    view_ = fmt::format("{} {} {} {}", left, top, part.width(), part.height());
    min_side_ = 10.0F * static_cast<float>(std::max(part.width(), part.height())) / static_cast<float>(side);
    marks_ = fmt::format(R"(<image x="{}" y="{}" width="{}" height="{}" href="{}"/>)", left, top, part.width(),
                         part.height(), jpeg_url(encode_jpeg(part)));
  }

  // A box that is too small to see is drawn larger, around the object.
  void mark(const Box& box, const MarkStyle& style, std::string_view tooltip) {
    const Box at = placement_.to_canvas(box);
    const float width = std::max(at.width(), min_side_);
    const float height = std::max(at.height(), min_side_);
    const std::string place = fmt::format(R"(x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}")",
                                          (at.x0 + at.x1 - width) / 2, (at.y0 + at.y1 - height) / 2, width, height);
    if (&style != &kCorrect) marks_ += fmt::format(R"(<rect class="edge" {}/>)", place);
    marks_ += fmt::format(R"(<rect class="{}" stroke="{}" {}><title>{}</title></rect>)", style.css_class, style.colour,
                          place, escape_html(tooltip));
  }

  // `caption` is HTML.
  std::string figure(std::string_view css_class, std::string_view caption) const {
    return fmt::format(R"(<figure class="marked {}"><svg viewBox="{}">{}</svg><figcaption>{}</figcaption></figure>)",
                       css_class, view_, marks_, caption);
  }

 private:
  Letterbox placement_;
  std::string view_;
  float min_side_;
  std::string marks_;
};

std::string file_name(const LabelledImage& image) {
  return fmt::format(R"(<b title="{}">{}</b>)", escape_html(image.path.native()),
                     name_html(image.path.filename().native()));
}

std::string worst_image(const Validation::Example& example, const ReportContents& contents) {
  const LabelledImage& image = contents.images[example.image];
  std::vector<Match> matches =
      match_detections(example.detections, image.labels, static_cast<float>(contents.validation.scores.all.best_conf));
  std::map<Match::Kind, int64_t> counts;
  for (const Match& match : matches) ++counts[match.kind];
  // Earlier ones lie on top: mistakes, and of those the small ones, which could not be pointed at under a large box.
  std::ranges::stable_sort(matches, {}, [](const Match& match) {
    const Box& box = match.kind == Match::Kind::kMissed ? match.label.box : match.detection.box;
    return std::pair(match.kind == Match::Kind::kCorrect, box.area());
  });
  matches.resize(std::min(matches.size(), kMaxMarks));

  MarkedPicture picture(image, image.size.bounds(), kPictureSide);
  std::map<std::pair<int32_t, int32_t>, int64_t> mix_ups;
  for (const auto& [kind, detection, label] : std::views::reverse(matches)) {
    const std::string& truth = contents.classes[label.class_id];
    const std::string found = fmt::format("{} {:.2f}", contents.classes[detection.class_id], detection.score);
    if (kind == Match::Kind::kCorrect) {
      picture.mark(detection.box, kCorrect, found);
    } else if (kind == Match::Kind::kMissed) {
      picture.mark(label.box, kMissed, "missed: " + truth);
    } else if (kind == Match::Kind::kWrongClass) {
      picture.mark(detection.box, kWrongClass, fmt::format("{} taken for {}", truth, found));
      ++mix_ups[{label.class_id, detection.class_id}];
    } else {
      picture.mark(detection.box, kFalse, "false: " + found);
    }
  }

  std::string caption =
      fmt::format("{}: {} correct, {} missed, {} false, {} of a wrong class", file_name(image),
                  counts[Match::Kind::kCorrect], counts[Match::Kind::kMissed],
                  counts[Match::Kind::kFalse] + counts[Match::Kind::kUnlabelled], counts[Match::Kind::kWrongClass]);
  std::vector<std::string> named;
  for (const auto& [ids, count] : mix_ups) {
    if (named.size() == kMixUpsNamed) break;
    named.push_back(fmt::format("{} taken for {}", name_html(contents.classes[ids.first]),
                                name_html(contents.classes[ids.second])));
  }
  if (mix_ups.size() > named.size()) named.emplace_back("…");
  if (!named.empty()) caption += fmt::format(" ({})", fmt::join(named, "; "));
  return picture.figure("whole", caption);
}

// A square around the box, moved and cut to lie inside the image.
Box surroundings(const Box& box, const Box& bounds) {
  const float side = std::max(2 * std::max(box.width(), box.height()), 48.0F);
  const float left = std::max(std::min((box.x0 + box.x1 - side) / 2, bounds.x1 - side), 0.0F);
  const float top = std::max(std::min((box.y0 + box.y1 - side) / 2, bounds.y1 - side), 0.0F);
  return Box{left, top, left + side, top + side}.clipped_to(bounds);
}

std::string unlabelled_crop(const Validation::Unlabelled& found, const ReportContents& contents) {
  const LabelledImage& image = contents.images[found.image];
  const Box window = surroundings(found.detection.box, image.size.bounds());
  const std::string& name = contents.classes[found.detection.class_id];
  MarkedPicture picture(image, window, kCropSide);
  size_t marks = 0;
  for (const Label& label : image.labels) {
    if (label.box.clipped_to(window).area() <= 0 || ++marks > kMaxMarks) continue;
    picture.mark(label.box, kCorrect, "label: " + contents.classes[label.class_id]);
  }
  picture.mark(found.detection.box, kFalse, name);
  return picture.figure("crop",
                        fmt::format("{} {:.2f}<br>{}", name_html(name), found.detection.score, file_name(image)));
}

}  // namespace

std::string_view mistakes_style() {
  return R"(
.marked figcaption{font-weight:400;font-size:13px}.marked svg{display:block;width:100%}
.whole{width:552px}.whole svg{max-height:460px;background:#f1f4f8}.crop{width:172px}.crop svg{height:172px;background:#f1f4f8}
.marked rect{fill:none;pointer-events:all;vector-effect:non-scaling-stroke;stroke-width:2}
.marked .correct{stroke-width:1;fill:#00c08b;fill-opacity:.2}.marked .missed{stroke-dasharray:5 2}
.marked .edge{stroke:#000;stroke-opacity:.6;stroke-width:3.5;pointer-events:none}
)";
}

std::string worst_images_section(const ReportContents& contents) {
  const Validation& validation = contents.validation;
  if (validation.worst.empty()) return {};
  std::string html = fmt::format(
      "<h2>The worst images</h2><p>These have the most mistakes at conf={:.3f}. Point at a box to see its class and "
      R"(score.</p><p class="legend" style="margin:0">)",
      validation.scores.all.best_conf);
  for (const MarkStyle& style : {kMissed, kFalse, kWrongClass, kCorrect})
    html += legend_entry(style.colour, style.name);
  html += R"(</p><div class="row">)";
  for (const Validation::Example& example : validation.worst) html += worst_image(example, contents);
  return html + "</div>";
}

std::string unlabelled_section(const ReportContents& contents) {
  const Validation& validation = contents.validation;
  if (validation.unlabelled.empty()) return {};
  std::string crops;
  std::string rows;
  for (size_t i = 0; i < validation.unlabelled.size(); ++i) {
    const auto& [image, detection] = validation.unlabelled[i];
    if (i < kCrops) crops += unlabelled_crop(validation.unlabelled[i], contents);
    const Box& box = detection.box;
    rows += fmt::format(
        R"(<tr><td>{}</td><td class="text">{}</td><td>{:.3f}</td><td>{:.0f}, {:.0f}, {:.0f}, {:.0f}</td></tr>)",
        name_html(contents.images[image].path.native()), name_html(contents.classes[detection.class_id]),
        detection.score, box.x0, box.y0, box.x1, box.y1);
  }
  return fmt::format(
      "<h2>Detections without a label</h2><p>These score above conf={:.3f}, and overlap no label by an IoU of {}. The "
      "most confident of them are often objects that the labels lack. They are red here, and labels are green. Of {} "
      R"(in all, the table lists the best {}, with each object once.</p><div class="row">{}</div><div class="list" style="max-height:260px"><table><tr><th>Image</th>)"
      R"(<th class="text">Class</th><th>Score</th><th>Left, top, right, bottom</th></tr>{}</table></div>)",
      validation.scores.all.best_conf, Match::kUnlabelledIou, validation.unlabelled_count, validation.unlabelled.size(),
      crops, rows);
}

}  // namespace berth::detect

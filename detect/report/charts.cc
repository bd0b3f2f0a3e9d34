#include "detect/report/charts.h"

#include <fmt/core.h>

#include <cmath>

namespace berth::detect {
namespace {

// At most `most` characters of UTF-8, the last of which says so if there were more.
std::string shorten(std::string_view text, size_t most) {
  size_t characters = 0;
  size_t cut = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if ((text[i] & 0xC0) == 0x80) continue;
    if (++characters == most) cut = i;
    if (characters > most) return std::string(text.substr(0, cut)) + "…";
  }
  return std::string(text);
}

// The rows and columns of a confusion matrix that can be read: classes, perhaps all the others as one, and background.
class MatrixLayout {
 public:
  static constexpr size_t kMaxShownClasses = 80;
  static constexpr size_t kClassesOfMany = 40;

  MatrixLayout(const ConfusionMatrix& matrix, std::span<const std::string> classes) {
    std::map<int32_t, int64_t> mistakes;
    for (const auto& [cell, count] : matrix.counts) {
      for (const int32_t id : {cell.first, cell.second}) mistakes[id] += cell.first != cell.second ? count : 0;
    }
    mistakes.erase(ConfusionMatrix::kBackground);
    std::vector<std::pair<int32_t, int64_t>> shown(mistakes.begin(), mistakes.end());
    if (shown.size() > kMaxShownClasses) {
      std::stable_sort(shown.begin(), shown.end(), [](const auto& a, const auto& b) { return a.second > b.second; });
      shown.resize(kClassesOfMany);
    }
    for (const auto& entry : shown) add(entry.first, classes[entry.first]);
    others = mistakes.size() - shown.size();
    if (others > 0) names.push_back(fmt::format("({} others)", others));
    add(ConfusionMatrix::kBackground, "(background)");
  }

  size_t place(int32_t class_id) const { return places_.contains(class_id) ? places_.at(class_id) : kClassesOfMany; }

  std::vector<std::string> names;
  size_t others = 0;

 private:
  void add(int32_t class_id, const std::string& name) {
    places_[class_id] = names.size();
    names.push_back(name);
  }

  std::map<int32_t, size_t> places_;
};

}  // namespace

std::string draw_small_curve(std::span<const float> curve) {
  // A staircase, with a corner only where the precision changes.
  std::string path = "M0 100";
  int64_t last = 100;
  for (size_t step = 0; step < curve.size(); ++step) {
    const int64_t level = 100 - std::lround(100 * curve[step]);
    if (level != last) path += fmt::format("H{}V{}", step, last = level);
  }
  return fmt::format(
      R"(<svg class="small" viewBox="0 0 100 100" preserveAspectRatio="none"><path d="{}H100V100z"/></svg>)", path);
}

std::string draw(const ConfusionMatrix& matrix, std::span<const std::string> classes) {
  const MatrixLayout layout(matrix, classes);
  const int count = static_cast<int>(layout.names.size());
  // Among the other classes, a mistake would look like a hit, so those are left out.
  std::map<std::pair<size_t, size_t>, int64_t> cells;
  std::vector<int64_t> row_sums(count);
  for (const auto& [cell, number] : matrix.counts) {
    const std::pair at(layout.place(cell.first), layout.place(cell.second));
    if (at.first != at.second || cell.first == cell.second) cells[at] += number;
    row_sums[at.first] += number;
  }

  constexpr size_t kMaxCharacters = 22;
  const int cell = std::clamp(920 / count, 11, 64);
  const int font = std::min(cell - 1, 13);
  // Bytes are about as many as the half-widths of any script. Capitals are wider.
  size_t longest = 0;
  for (const std::string& name : layout.names) {
    const std::string shown = shorten(name, kMaxCharacters);
    const size_t capitals = std::ranges::count_if(shown, [](char c) { return c >= 'A' && c <= 'Z'; });
    longest = std::max(longest, shown.size() + capitals * 3 / 5);
  }
  const int margin = 28 + font * static_cast<int>(std::min(longest, 8 * kMaxCharacters / 5)) * 5 / 8;
  const int side = cell * count;
  std::string marks = fmt::format(
      R"svg(<text class="mid" x="{0}" y="12">predicted</text><text class="mid" transform="translate(12 {0}) rotate(-90)">)svg"
      R"(true</text><rect class="ground" x="{1}" y="{1}" width="{2}" height="{2}"/><g style="font-size:{3}px">)",
      margin + side / 2, margin, side, font);
  for (int i = 0; i < count; ++i) {
    const std::string label = fmt::format("<title>{}</title>{}", escape_html(layout.names[i]),
                                          escape_html(shorten(layout.names[i], kMaxCharacters)));
    marks += fmt::format(
        R"svg(<text class="end" x="{0}" y="{1}">{2}</text><text transform="translate({1} {0}) rotate(-90)">)svg"
        R"({2}</text><path class="grid" d="M{3} {4}h{5}M{4} {3}v{5}"/>)",
        margin - 5, margin + i * cell + cell / 2 + font / 3, label, margin, margin + i * cell, side);
  }
  for (const auto& [at, number] : cells) {
    const double share = static_cast<double>(number) / static_cast<double>(row_sums[at.first]);
    const size_t left = margin + at.second * cell;
    const size_t top = margin + at.first * cell;
    marks += fmt::format(R"(<rect x="{}" y="{}" width="{}" height="{}" fill="{}" fill-opacity="{:.2f}">)", left, top,
                         cell, cell, kColours[at.first == at.second ? 0 : 5], 0.12 + 0.88 * share);
    marks += fmt::format("<title>{} taken for {}: {} ({:.0f}%)</title></rect>", escape_html(layout.names[at.first]),
                         escape_html(layout.names[at.second]), number, 100 * share);
    if (std::ssize(std::to_string(number)) * font * 2 / 3 > cell || cell < 18) continue;
    marks += fmt::format(R"(<text class="mid {}" x="{}" y="{}">{}</text>)", share > 0.6 ? "light" : "dark",
                         left + cell / 2, top + cell / 2 + font / 3, number);
  }
  const std::string note =
      layout.others == 0
          ? ""
          : fmt::format(R"(<p style="width:100%">These {} classes have the most mistakes.</p>)", count - 2);
  return fmt::format(
      R"({0}<svg role="img" aria-label="Confusion matrix" style="width:{1}px" viewBox="0 0 {1} {1}">{2}</g></svg>)",
      note, margin + side + 2, marks);
}

}  // namespace berth::detect

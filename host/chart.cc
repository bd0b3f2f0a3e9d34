#include "host/chart.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "host/html.h"
#include "host/progress.h"

namespace berth {
namespace {

// A range of values with round ends, and round steps between them.
class Axis {
 public:
  Axis(double low, double high, double least_step = 1e-12) {
    if (!(low < high)) high = low + std::max(std::abs(low) / 10, low == 0 ? 1 : least_step);
    const double rough = std::max((high - low) / 5, least_step);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    step_ = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    first_ = std::floor(low / step_);
    steps_ = std::max(static_cast<int>(std::ceil(high / step_) - first_), 1);
  }

  std::vector<PlotArea::Tick> ticks(int digits) const {
    std::vector<PlotArea::Tick> all;
    for (int step = 0; step <= steps_; ++step) {
      all.push_back({1.0 * step / steps_, fmt::format("{:.{}g}", (first_ + step) * step_, digits)});
    }
    return all;
  }

  // From 0 to 1, within the range.
  double place(double value) const { return (value / step_ - first_) / steps_; }

 private:
  double step_;
  double first_;
  int steps_;
};

std::pair<Axis, Axis> axes_of(const LineChart& chart) {
  if (chart.unit_square) return {{0, 1}, {0, 1}};
  double right = 1;
  double low = INFINITY;
  double high = 0;
  for (const Series& series : chart.series) {
    for (const auto& [x, y] : series.points) {
      right = std::max(right, x);
      if (!std::isfinite(y)) continue;
      low = std::min(low, y);
      high = std::max(high, y);
    }
  }
  high = std::min(high, chart.ceiling);
  return {{0, right, 1}, {std::min(low, high), high}};
}

// The attributes that give a line its look.
std::string stroke_of(const Series& series) {
  constexpr std::string_view kDashes[] = {"none", "7 3", "2 2", "9 3 2 3"};
  return fmt::format(R"(class="{}" stroke="{}" stroke-dasharray="{}")", series.name.empty() ? "faint" : "line",
                     series.colour, kDashes[series.dashes % std::size(kDashes)]);
}

}  // namespace

std::string PlotArea::axes(std::span<const Tick> x_ticks, std::span<const Tick> y_ticks) const {
  std::string marks;
  for (const auto& [place, label] : y_ticks) {
    marks += fmt::format(R"(<path class="grid" d="M{} {:.1f}h{}"/><text class="end" x="{}" y="{:.1f}">{}</text>)", left,
                         y(place), width, left - 6, y(place) + 4, escape_html(label));
  }
  for (const auto& [place, label] : x_ticks) {
    marks += fmt::format(R"(<text class="mid" x="{:.1f}" y="{}">{}</text>)", x(place), y(0) + 16, escape_html(label));
  }
  return marks;
}

std::string PlotArea::dashed_line(double x_place) const {
  return fmt::format(R"(<path class="mark" d="M{:.1f} {}v{}"/>)", x(x_place), top, height);
}

std::string svg_image(std::string_view label, double width, double height, std::string_view marks) {
  return fmt::format(R"(<svg role="img" aria-label="{}" viewBox="0 0 {} {}">{}</svg>)", escape_html(label), width,
                     height, marks);
}

std::string legend_entry(std::string_view colour, std::string_view name) {
  return fmt::format(R"(<span><i style="background:{}"></i>{}</span>)", colour, name_html(name));
}

std::string legend_entry(const Series& series) {
  return fmt::format(R"(<span><svg class="key"><polyline {} points="0,5 26,5"/></svg>{}</span>)", stroke_of(series),
                     name_html(series.name));
}

std::string draw_chart(const LineChart& chart) {
  const PlotArea area = chart.is_large ? PlotArea{52, 8, 480, 240} : PlotArea{52, 8, 290, 170};
  const std::pair<Axis, Axis> axes = axes_of(chart);
  const auto x = [&](double value) { return area.x(axes.first.place(value)); };
  const auto y = [&](double value) { return area.y(std::min(axes.second.place(value), 1.0)); };

  std::string marks = area.axes(axes.first.ticks(6), axes.second.ticks(4));
  marks += fmt::format(R"(<text class="mid" x="{}" y="{}">{}</text>)", area.x(0.5), area.y(0) + 32,
                       escape_html(chart.x_name));

  std::string legend;
  for (const Series& series : chart.series) {
    std::string line;
    std::string dots;
    const auto& points = series.points;
    for (size_t i = 0; i < points.size(); ++i) {
      const auto [along, up] = points[i];
      if (!std::isfinite(up)) continue;
      // A level stretch needs only its two ends.
      const bool is_level = i > 0 && i + 1 < points.size() && points[i - 1].second == up && points[i + 1].second == up;
      if (!is_level) line += fmt::format("{:.1f},{:.1f} ", x(along), y(up));
      if (points.size() > 30) continue;
      dots += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5" fill="{}"><title>{}: {:.4g}</title></circle>)",
                          x(along), y(up), series.colour, along, up);
    }
    marks += fmt::format(R"(<polyline {} points="{}"><title>{}</title></polyline>{})", stroke_of(series), line,
                         escape_html(series.name), dots);
    if (chart.has_legend && !series.name.empty()) legend += legend_entry(series);
  }
  if (chart.marked_x != 0) marks += area.dashed_line(axes.first.place(chart.marked_x));
  const double width = area.x(1) + 18;
  return fmt::format(R"(<figure style="width:{}px"><figcaption>{}</figcaption>{}<p class="legend">{}</p></figure>)",
                     width, escape_html(chart.title), svg_image(chart.title, width, area.y(0) + 36, marks), legend);
}

std::string draw_time_shares(std::span<const std::pair<std::string, double>> parts) {
  double whole = 0;
  for (const auto& part : parts) whole += part.second;
  if (whole == 0) return {};
  std::string bar;
  std::string rows;
  double left = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& [name, seconds] = parts[i];
    const double percent = 100 * seconds / whole;
    bar += fmt::format(R"(<rect x="{:.2f}" width="{:.2f}" height="2.4" fill="{}"/>)", left, percent, kColours[i]);
    rows += fmt::format("<tr><td>{}</td><td>{}</td><td>{:.1f}%</td></tr>", legend_entry(kColours[i], name),
                        seconds < 10 ? fmt::format("{:.1f}s", seconds) : format_duration(seconds), percent);
    left += percent;
  }
  return fmt::format("<h2>Where the time went</h2>{}<table>{}</table>", svg_image("Shares of time", 100, 2.4, bar),
                     rows);
}

}  // namespace berth

// Charts as HTML with inline SVG, for a page of html.h. All names and labels are plain text.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace berth {

// Colours that can be told apart, also with the common kinds of colour blindness.
inline constexpr std::string_view kColours[] = {"#0072b2", "#e69f00", "#009e73", "#cc79a7",
                                                "#56b4e9", "#d55e00", "#7a5195", "#8c8c00"};

// The area between a chart's axes, in the units of its SVG. Places along an axis go from 0 to 1.
struct PlotArea {
  struct Tick {
    double place = 0;
    std::string label;
  };

  double x(double place) const { return left + width * place; }
  double y(double place) const { return top + height * (1 - place); }

  // The labels of both axes, and a grid line for each tick of the y axis.
  std::string axes(std::span<const Tick> x_ticks, std::span<const Tick> y_ticks) const;
  std::string dashed_line(double x_place) const;

  double left = 0;
  double top = 0;
  double width = 0;
  double height = 0;
};

// An image of `marks`, which are SVG elements.
std::string svg_image(std::string_view label, double width, double height, std::string_view marks);
// A square of the colour, before the name.
std::string legend_entry(std::string_view colour, std::string_view name);

struct Series {
  std::string name;  // One without a name is faint, and is not in the legend.
  std::string_view colour;
  std::vector<std::pair<double, double>> points;  // Those that are not finite are left out.
  int dashes = 0;  // 0 is a solid line. Other numbers give patterns, which tell more lines apart than colours can.
};

// The same with a piece of the series' line.
std::string legend_entry(const Series& series);

struct LineChart {
  std::string title;
  std::string x_name;
  std::vector<Series> series;
  bool unit_square = false;  // Both axes go from 0 to 1.
  bool is_large = false;
  double ceiling = 1e30;  // The y axis goes no higher.
  double marked_x = 0;    // Gets a dashed line, unless zero.
  bool has_legend = true;
};

std::string draw_chart(const LineChart& chart);

// A section with one bar that is divided among up to eight named parts, and their seconds. Empty if all are zero.
std::string draw_time_shares(std::span<const std::pair<std::string, double>> parts);

}  // namespace berth

// The ONNX forms of the ops that turn a detector's predictions into boxes, which Berth runs as single kernels.
#include <numeric>

#include "berth/core/ops/multibox.h"
#include "train/io/onnx/converter.h"

namespace berth::onnx {
namespace {

// [N, anchors, values] as [N, values, anchors], which is how the levels' channels already lie.
Order anchors_last() { return channels_first(3); }

// The pixels from one cell of a level to the next, along one axis: a stride, or else what divides the image evenly.
struct CellStep {
  std::optional<double> stride;
  Size image;
};

// [2, cells]: x and y in pixels, for the level that is this input. It is a constant where it can be, since not every
// runtime computes with shapes.
Value cell_centres(Converter& c, int input, const CellStep& down, const CellStep& across) {
  Graph& g = c.graph();
  if (c.is_dynamic()) {
    const auto centres = [&](int nchw_axis, const CellStep& step) {
      const Value cells = g.as_number(g.length(c.input(input, channels_first(4)), nchw_axis));
      const Value pixels =
          step.stride ? g.scalar(*step.stride) : g.node("Div", {g.as_number(c.length(step.image)), cells});
      return g.node("Mul", {g.node("Range", {g.scalar(0.5), cells, g.scalar(1)}), pixels});
    };
    const Value xs = g.node("Mul", {centres(3, across), g.floats({1, 0}, {2, 1, 1})});
    const Value ys = g.node("Mul", {g.reshape(centres(2, down), {-1, 1}), g.floats({0, 1}, {2, 1, 1})});
    return g.reshape(g.node("Add", {xs, ys}), {2, -1});
  }
  const int64_t height = c.info(input).shape[1];
  const int64_t width = c.info(input).shape[2];
  const auto centre = [](int64_t cell, int64_t cells, const CellStep& step) {
    const double pixels = step.stride.value_or(static_cast<double>(step.image.example) / static_cast<double>(cells));
    return static_cast<float>((static_cast<double>(cell) + 0.5) * pixels);
  };
  std::vector<float> centres(2 * height * width);
  for (int64_t i = 0; i < height * width; ++i) {
    centres[i] = centre(i % width, width, across);
    centres[height * width + i] = centre(i / width, height, down);
  }
  return g.floats(centres, {2, height * width});
}

void set_boxes_and_scores(Converter& c, const std::vector<Value>& boxes, const std::vector<Value>& scores) {
  c.set_result(c.graph().node("Concat", boxes, {{"axis", 2}}), anchors_last(), 0);
  c.set_result(c.graph().node("Concat", scores, {{"axis", 2}}), anchors_last(), 1);
}

// The inputs are each level's box and class logits, and the numbers are the strides.
void decode_detections(Converter& c) {
  Graph& g = c.graph();
  std::vector<Value> boxes;
  std::vector<Value> scores;
  for (int level = 0; 2 * level < c.input_count(); ++level) {
    const int64_t bins = c.info(2 * level).shape[3] / 4;
    const double stride = c.number(level);
    Value sides = c.input(2 * level, channels_first(4));
    if (bins > 1) sides = g.node("Softmax", {g.reshape(sides, {0, 4, bins, -1})}, {{"axis", 2}});
    // A corner's offset from the cell's centre is linear in its side's bins. Two of the sides lie before the centre.
    std::vector<float> weights(4 * 4 * bins);
    for (int64_t side = 0; side < 4; ++side) {
      for (int64_t bin = 0; bin < bins; ++bin) {
        const auto pixels = static_cast<float>(stride * static_cast<double>(bins > 1 ? bin : 1));
        weights[(side * 4 + side) * bins + bin] = side < 2 ? -pixels : pixels;
      }
    }
    const Value offsets = g.node("MatMul", {g.floats(weights, {4, 4 * bins}), g.reshape(sides, {0, 4 * bins, -1})});
    const Value centres = cell_centres(c, 2 * level, {stride}, {stride});
    boxes.push_back(g.node("Add", {offsets, g.node("Concat", {centres, centres}, {{"axis", 0}})}));
    scores.push_back(g.node("Sigmoid", {g.reshape(c.input(2 * level + 1, channels_first(4)), {0, 0, -1})}));
  }
  set_boxes_and_scores(c, boxes, scores);
}

// The inputs are each level's offsets and class logits. The numbers are the images' height and width, and then the
// width and height of each level's anchor shapes.
void decode_multibox(Converter& c) {
  Graph& g = c.graph();
  std::vector<Value> boxes;
  std::vector<Value> scores;
  for (int input = 0, number = 2; input < c.input_count(); input += 2) {
    const int64_t shapes = c.info(input).shape[3] / 4;
    // To [N, an anchor's values, cells, shapes].
    const auto by_anchor = [&](int which) {
      const Value x = g.reshape(c.input(which, channels_first(4)), {0, shapes, c.info(which).shape[3] / shapes, -1});
      return g.node("Transpose", {x}, {{"perm", Ints{0, 2, 3, 1}}});
    };
    const auto anchor_sizes = [&](double factor) {
      std::vector<float> sizes(2 * shapes);
      for (int i = 0; i < 2 * shapes; ++i)
        sizes[i % 2 * shapes + i / 2] = static_cast<float>(c.number(number + i) * factor);
      return g.floats(sizes, {2, 1, shapes});
    };
    const Value offsets = by_anchor(input);
    const Value shifts = g.node("Mul", {g.slice(offsets, 1, 0, 2), anchor_sizes(kAnchorCentreUnit)});
    const Value cells = cell_centres(c, input, {.image = c.size_argument(0)}, {.image = c.size_argument(1)});
    const Value centres = g.node("Add", {shifts, g.reshape(cells, {2, -1, 1})});
    const Value logs = g.node("Mul", {g.slice(offsets, 1, 2, 4), g.scalar(kAnchorSizeUnit)});
    const Value growth = g.node("Exp", {g.node("Clip", {logs, kAbsent, g.scalar(kMaxAnchorGrowth)})});
    const Value halves = g.node("Mul", {growth, anchor_sizes(0.5)});
    const Value corners =
        g.node("Concat", {g.node("Sub", {centres, halves}), g.node("Add", {centres, halves})}, {{"axis", 1}});
    boxes.push_back(g.reshape(corners, {0, 0, -1}));
    const Value shares = g.node("Softmax", {by_anchor(input + 1)}, {{"axis", 1}});
    scores.push_back(g.reshape(g.slice(shares, 1, 1, INT64_MAX), {0, 0, -1}));
    number += static_cast<int>(2 * shapes);
  }
  set_boxes_and_scores(c, boxes, scores);
}

Value column(Graph& g, const Value& x) { return g.node("Unsqueeze", {x, g.ints({2})}); }

// The best of each image's `candidates`, which are [N, count]: as many as the op has rows. Gives their scores and
// places. The op's first number is max_det.
std::pair<Value, Value> best_candidates(Converter& c, const Value& candidates) {
  Graph& g = c.graph();
  const Value count =
      c.is_dynamic() ? g.shorter(g.ints(c.integers(0, 1)), g.length(candidates, 1)) : g.ints({c.result().shape[1]});
  const Value places = g.new_name("places");
  return {g.node("TopK", {candidates, count}, {{"axis", 1}}, {g.new_name("scores"), places}), places};
}

// [N, count, 6], from three of [N, count]. The op's first input is the boxes.
Value rows_of(Converter& c, const Value& anchors, const Value& scores, const Value& class_ids) {
  Graph& g = c.graph();
  const Value corners = g.node("Tile", {column(g, anchors), g.ints({1, 1, 4})});
  const Value boxes = g.node("GatherElements", {c.plain(0), corners}, {{"axis", 1}});
  return g.node("Concat", {boxes, column(g, scores), column(g, g.cast(class_ids, kFloat32))}, {{"axis", 2}});
}

// Only the rows are exported, and not their counts. If the file declares their number, a small image that has fewer
// candidates gets rows of zeros.
void set_rows(Converter& c, Value rows) {
  Graph& g = c.graph();
  if (const Size count = c.result_size(1); c.is_dynamic() && count.is_fixed()) {
    rows = g.slice(g.node("Pad", {rows, g.ints({0, 0, 0, 0, count.example, 0})}), 1, 0, count.example);
  }
  c.set_result(rows, plain_order(3));
}

// The inputs are the boxes and the scores. The numbers are max_det, and whether any option filters the detections.
void top_detections(Converter& c) {
  if (c.number(1) != 0) c.refuse("only conf = 0, without agnostic and classes, has an ONNX form");
  Graph& g = c.graph();
  const Value classes = g.ints({c.info(1).shape[2]});
  const auto [scores, places] = best_candidates(c, g.reshape(c.plain(1), {0, -1}));
  set_rows(c, rows_of(c, g.node("Div", {places, classes}), scores, g.node("Mod", {places, classes})));
}

// The inputs are the boxes and the scores. The numbers are max_det, conf, iou, agnostic, and whether multi_label or
// classes is set.
void non_maximum_suppression(Converter& c) {
  if (c.number(4) != 0) c.refuse("multi_label and classes have no ONNX form");
  Graph& g = c.graph();
  // Each anchor's best class is its only candidate. These two are [N, 1, anchors].
  const Value all = c.input(1, anchors_last());
  const Value best = g.node("ReduceMax", {all}, {{"axes", Ints{1}}});
  const Value best_class = g.node("ArgMax", {all}, {{"axis", 1}});
  Value rivals = best;
  if (c.number(3) == 0) {
    Ints ids(c.info(1).shape[2]);
    std::iota(ids.begin(), ids.end(), 0);
    rivals = g.node("Where", {g.node("Equal", {best_class, g.reshape(g.ints(ids), {-1, 1})}), best, g.scalar(0)});
  }
  // A row for each box that is kept: its image, its class and its anchor.
  const Value kept = g.node("NonMaxSuppression", {c.plain(0), rivals, g.ints(c.integers(0, 1)),
                                                  g.floats({static_cast<float>(c.number(2))}, {1}),
                                                  g.floats({static_cast<float>(c.number(1))}, {1})});
  // Every other anchor's score becomes zero, which gives each image the same number of rows.
  const Value places = g.node("Gather", {kept, g.ints({0, 2})}, {{"axis", 1}});
  const Value by_anchor = g.reshape(best, {0, -1});
  const Value survivors =
      g.node("ScatterND", {g.node("Mul", {by_anchor, g.scalar(0)}), places, g.node("GatherND", {by_anchor, places})});
  const auto [scores, anchors] = best_candidates(c, survivors);
  const Value class_ids = g.node("GatherElements", {g.reshape(best_class, {0, -1}), anchors}, {{"axis", 1}});
  const Value is_detection = column(g, g.node("Greater", {scores, g.scalar(0)}));
  set_rows(c, g.node("Where", {is_detection, rows_of(c, anchors, scores, class_ids), g.scalar(0)}));
}

// Float16 would put a corner of a 640-pixel image on a grid of half a pixel.
Form in_float32(void (*form)(Converter&)) {
  return [form](Converter& c) {
    c.graph().keep_float32(true);
    form(c);
    c.graph().keep_float32(false);
  };
}

}  // namespace

void add_detection_forms(Forms& forms) {
  forms.insert({{"decode_detections", in_float32(decode_detections)},
                {"decode_multibox", in_float32(decode_multibox)},
                {"top_detections", in_float32(top_detections)},
                {"non_maximum_suppression", in_float32(non_maximum_suppression)}});
}

}  // namespace berth::onnx

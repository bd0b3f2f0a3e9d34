#include "python/binding/arrays.h"

#include <algorithm>
#include <cmath>
#include <memory>

namespace berth::python {
namespace {

// Gives `value` to Python, which deletes it with the last array that has the result as its owner.
template <class T>
nb::capsule hand_over(std::unique_ptr<T> value) {
  return {value.release(), [](void* owned) noexcept { delete static_cast<T*>(owned); }};
}

}  // namespace

detect::ImageView view_of(const PixelArray& array) {
  const size_t height = array.shape(0);
  const size_t width = array.shape(1);
  if (height * width < 1 || height * width > detect::kMaxImagePixels) {
    throw InvalidArgument(
        fmt::format("the image is {} x {}, expected 1 to {} pixels", width, height, detect::kMaxImagePixels));
  }
  if ((width > 1 && array.stride(1) != 3) || std::abs(array.stride(2)) != 1 || (height > 1 && array.stride(0) == 0)) {
    throw InvalidArgument("the image's pixels are not adjacent in memory, expected a contiguous array");
  }
  const bool is_rgb = array.stride(2) < 0;
  return {array.data() - (is_rgb ? 2 : 0),
          {static_cast<int>(width), static_cast<int>(height)},
          height > 1 ? array.stride(0) : 0,
          is_rgb ? detect::ChannelOrder::kRgb : detect::ChannelOrder::kBgr};
}

detect::Image to_image(const PixelArray& array) {
  const detect::ImageView view = view_of(array);
  detect::Image image(view.size);
  for (int y = 0; y < image.height(); ++y) {
    uint8_t* row = image.at(0, y);
    std::copy_n(view.row(y), 3 * image.width(), row);
    if (view.order == detect::ChannelOrder::kRgb) continue;
    for (int x = 0; x < image.width(); ++x) std::swap(row[3 * x], row[3 * x + 2]);
  }
  return image;
}

nb::object to_array(detect::Image image) {
  const auto height = static_cast<size_t>(image.height());
  const auto width = static_cast<size_t>(image.width());
  auto owned = std::make_unique<detect::Image>(std::move(image));
  uint8_t* first_blue = owned->at(0, 0) + 2;
  return nb::ndarray<nb::numpy, uint8_t>(first_blue, {height, width, 3}, hand_over(std::move(owned)),
                                         {3 * static_cast<int64_t>(width), 3, -1})
      .cast();
}

std::vector<detect::Detection> to_detections(const DetectionArray& array) {
  std::vector<detect::Detection> detections;
  for (const float* row = array.data(); row < array.data() + array.size(); row += 6) {
    if (!std::all_of(row, row + 6, [](float value) { return std::isfinite(value); }) || row[5] < 0 ||
        row[5] >= detect::kMaxClasses) {
      throw InvalidArgument(fmt::format("detection {} is not a box, a score and a class number", detections.size()));
    }
    detections.push_back({{row[0], row[1], row[2], row[3]}, static_cast<int32_t>(row[5]), row[4]});
  }
  return detections;
}

nb::object to_array(const std::vector<detect::Detection>& detections) {
  auto rows = std::make_unique<std::vector<float>>();
  rows->reserve(6 * detections.size() + 1);  // An empty array needs an address too.
  for (const auto& [box, id, score] : detections) {
    rows->insert(rows->end(), {box.x0, box.y0, box.x1, box.y1, score, static_cast<float>(id)});
  }
  float* first = rows->data();
  return nb::ndarray<nb::numpy, float>(first, {detections.size(), 6}, hand_over(std::move(rows))).cast();
}

}  // namespace berth::python

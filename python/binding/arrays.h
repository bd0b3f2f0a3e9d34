// Images and detections as NumPy arrays. The arrays of images are height x width x 3, in BGR order.
#pragma once

#include <nanobind/ndarray.h>

#include "berth/detect/image.h"
#include "python/binding/convert.h"

namespace berth::python {

using PixelArray = nb::ndarray<const uint8_t, nb::shape<-1, -1, 3>, nb::device::cpu>;
// A row is x0, y0, x1, y1, the score and the class.
using DetectionArray = nb::ndarray<const float, nb::shape<-1, 6>, nb::c_contig, nb::device::cpu>;

// The channels may run backwards, as in a BGR view of RGB pixels. Throws InvalidArgument for any other layout than
// adjacent pixels.
detect::ImageView view_of(const PixelArray& array);
detect::Image to_image(const PixelArray& array);
// A BGR view that owns the image.
nb::object to_array(detect::Image image);

std::vector<detect::Detection> to_detections(const DetectionArray& array);
nb::object to_array(const std::vector<detect::Detection>& detections);

}  // namespace berth::python

#pragma once

#include "python/binding/convert.h"

namespace berth::python {

// Adds the predictor, its streams, and the functions on images.
void bind_prediction(nb::module_& module);

}  // namespace berth::python

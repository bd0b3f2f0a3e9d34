#pragma once

#include "berth/detect/image.h"

namespace berth::detect {

// Writes `image` as RGB at another size, as resize() does, to rows that are `pitch` bytes apart. It uses all of this
// thread's num_threads().
void resize_into(const ImageView& image, ImageSize size, uint8_t* out, int64_t pitch);

}  // namespace berth::detect

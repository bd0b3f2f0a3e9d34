#pragma once

#include "berth/detect/image.h"

namespace berth::detect {

// Writes `image` as RGB at another size, as resize() does, to rows that are `pitch` bytes apart. It uses all of this
// thread's num_threads().
void resize_into(const ImageView& image, ImageSize size, uint8_t* out, int64_t pitch);
// The same, onto all of a canvas whose rows have no gaps. The scaled size fits it.
void letterbox_into(const ImageView& image, const Letterbox& placement, uint8_t* canvas);

}  // namespace berth::detect

#include <fmt/core.h>

#include <map>
#include <mutex>
#include <shared_mutex>

#include "berth/core/interop.h"
#include "berth/core/ops/batch_norm.h"
#include "berth/core/ops/creation.h"
#include "berth/core/ops/elementwise.h"
#include "berth/detect/inference.h"
#include "berth/placement/scope.h"
#include "detect/eval/detection_pass.h"
#include "detect/image/resize.h"
#include "host/divide_up.h"
#include "host/require_range.h"

namespace berth::detect {
namespace {

// A longer batch runs in parts of about this many pixels, which are 32 images at 640.
constexpr int64_t kMaxPixelsAtOnce = int64_t{32} * 640 * 640;

void check_view(const ImageView& image) {
  const auto [width, height] = image.size;
  if (image.pixels == nullptr || width < 1 || height < 1 || image.size.pixels() > kMaxImagePixels) {
    throw InvalidArgument(fmt::format("Predictor: the image is {}x{}{}, expected 1 to {} pixels", width, height,
                                      image.pixels == nullptr ? " at a null pointer" : "", kMaxImagePixels));
  }
  const int64_t row = int64_t{3} * width;
  if (image.stride != 0 && image.stride > -row && image.stride < row) {
    throw InvalidArgument(
        fmt::format("Predictor: the stride is {} bytes, but a row of {} pixels takes {}", image.stride, width, row));
  }
}

Device device_of(const Detector& detector) {
  const std::vector<Parameter> parameters = detector.parameters();
  return parameters.empty() ? current_device() : parameters[0].value.device();
}

// detect() switches a detector that is in training mode out of it and back, and so must then run alone. One lock
// serves all predictors, since several may share a detector.
class ModeLock {
 public:
  explicit ModeLock(const Detector& detector) : shared_(mutex()) {
    if (!detector.training()) return;
    shared_.unlock();
    alone_ = std::unique_lock(mutex());
  }

 private:
  static std::shared_mutex& mutex() {
    static std::shared_mutex instance;
    return instance;
  }

  std::shared_lock<std::shared_mutex> shared_;
  std::unique_lock<std::shared_mutex> alone_;
};

}  // namespace

class Predictor::Impl {
 public:
  explicit Impl(const Model& model)
      : classes(model.classes),
        class_ids(model.class_ids),
        detector_(*model.detector),
        device_(device_of(detector_)),
        stretches_(detector_.traits().stretches),
        imgsz_(model.imgsz.value_or(detector_.traits().imgsz)),
        iou_(detector_.traits().nms_iou),
        max_det_(model.max_det.value_or(NmsOptions().max_det)) {
    while (std::ssize(classes) < detector_.class_count()) classes.push_back(std::to_string(classes.size()));
  }

  NmsOptions checked_nms(const PredictOptions& options) const {
    require_range("conf", options.conf, 0, 1);
    require_range("iou", options.iou.value_or(0), 0, 1);
    require_range("max_det", options.max_det.value_or(1), 1, kMaxNmsCandidates);
    for (const int id : options.classes) require_range("a number in classes", id, 0, detector_.class_count() - 1);
    if (!is_floating(options.dtype)) {
      throw InvalidArgument(fmt::format("dtype is {}, expected a floating one", to_string(options.dtype)));
    }
    return {.conf = options.conf,
            .iou = options.iou.value_or(iou_),
            .max_det = options.max_det.value_or(max_det_),
            .agnostic = options.agnostic,
            .classes = options.classes};
  }

  Letterbox placement(ImageSize size, const PredictOptions& options) const {
    const int imgsz = usable_imgsz(detector_, options.imgsz.value_or(imgsz_));
    const ImageSize square{imgsz, imgsz};
    const ImageSize scaled = stretches_ ? square : fit_within(size, square);
    const auto padded = [stride = detector_.stride()](int side) {
      return static_cast<int>(divide_up(side, stride)) * stride;
    };
    return {size, scaled, options.rect ? ImageSize{padded(scaled.width), padded(scaled.height)} : square};
  }

  std::vector<std::vector<Detection>> predict(std::span<const ImageView> images, const PredictOptions& options) {
    const NmsOptions nms = checked_nms(options);
    std::vector<Letterbox> placements;
    std::map<std::pair<int, int>, std::vector<size_t>> by_canvas;
    for (const ImageView& image : images) {
      check_view(image);
      const ImageSize canvas = placements.emplace_back(placement(image.size, options)).canvas;
      by_canvas[{canvas.width, canvas.height}].push_back(placements.size() - 1);
    }

    std::vector<std::vector<Detection>> found(images.size());
    for (const auto& [sides, group] : by_canvas) {
      const ImageSize canvas{sides.first, sides.second};
      const size_t at_once = std::clamp<int64_t>(kMaxPixelsAtOnce / canvas.pixels(), 1, images_at_once(nms));
      for (size_t first = 0; first < group.size(); first += at_once) {
        const auto part = std::span(group).subspan(first, std::min(at_once, group.size() - first));
        // Left as it is, so that each row is first touched by the thread that then reads it.
        const auto pixels = std::make_unique_for_overwrite<uint8_t[]>(part.size() * canvas.pixels() * 3);
        for (int64_t slot = 0; const size_t i : part) {
          letterbox_into(images[i], placements[i], pixels.get() + slot++ * canvas.pixels() * 3);
        }
        const Tensor rows = run(pixels.get(), {std::ssize(part), canvas.height, canvas.width, 3}, options.dtype, nms);
        for (size_t slot = 0; std::vector<Detection> & detections : read_detections(rows)) {
          const size_t i = part[slot++];
          for (Detection& each : detections) each.box = placements[i].to_original(each.box);
          found[i] = std::move(detections);
        }
      }
    }
    return found;
  }

  CaptureStats capture_stats() {
    const std::lock_guard lock(capture_mutex_);
    return capture_.stats();
  }

  std::vector<std::string> classes;
  std::vector<OriginalId> class_ids;

 private:
  // Gives the rows of KeptDetections.
  Tensor run(uint8_t* pixels, const Shape& shape, DType dtype, const NmsOptions& nms) {
    const ModeLock mode(detector_);
    const DeviceScope on(device_);
    const NoGradScope no_grad;
    const FoldedWeights::Scope folding(folded_);
    const auto detect = [&](const Tensor& bytes) {
      return detector_.select(detector_.detect(affine(bytes, 1 / 255.0F, 0, dtype)), nms).rows;
    };
    if (device_.type() == "CPU") return detect(wrap(pixels, shape, {.device = device_}));

    Tensor rows;
    const std::lock_guard lock(capture_mutex_);
    capture_.run(
        [&] { rows = detect(from_bytes(std::as_bytes(std::span(pixels, shape.numel())), shape, DType::kUInt8)); });
    return rows;
  }

  const Detector& detector_;
  Device device_;
  bool stretches_;
  int imgsz_;
  float iou_;
  int max_det_;
  FoldedWeights folded_;
  std::mutex capture_mutex_;
  CaptureContext capture_;
};

Predictor::Predictor(const Model& model) {
  if (!model.detector) throw InvalidArgument("Predictor: the model has no detector");
  impl_ = std::make_unique<Impl>(model);
}

Predictor::~Predictor() = default;
Predictor::Predictor(Predictor&&) noexcept = default;
Predictor& Predictor::operator=(Predictor&&) noexcept = default;

std::vector<Detection> Predictor::operator()(const ImageView& image, const PredictOptions& options) const {
  return std::move(impl_->predict({&image, 1}, options)[0]);
}

std::vector<std::vector<Detection>> Predictor::operator()(std::span<const ImageView> images,
                                                          const PredictOptions& options) const {
  return impl_->predict(images, options);
}

ImageSize Predictor::scaled_size(ImageSize size, const PredictOptions& options) const {
  impl_->checked_nms(options);
  return impl_->placement(size, options).scaled;
}

const std::vector<std::string>& Predictor::classes() const { return impl_->classes; }

const std::vector<OriginalId>& Predictor::class_ids() const { return impl_->class_ids; }

CaptureStats Predictor::capture_stats() const { return impl_->capture_stats(); }

}  // namespace berth::detect

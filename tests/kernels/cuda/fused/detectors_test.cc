// Whole training steps of the detectors, with the fused kernels.
#include <iostream>

#include "berth/berth.h"
#include "berth/detect/estimate.h"
#include "berth/detect/ssd.h"
#include "berth/detect/yolo.h"
#include "tests/kernels/cuda/fused/devices.h"
#include "tests/kernels/cuda/steps.h"
#include "tests/support/gpu.h"

namespace berth::kernels::cuda {
namespace {

using OnAnH100 = EmulatedTest;

// Of a step after the first, which does not also make the optimizer's state.
LaunchCounts launches_of_a_step(std::string_view device, const char* architecture, int batch, int imgsz) {
  const DeviceScope on(dry_run_device(find_device(device)));
  const auto model = detect::make_detector(architecture, 80);
  const optim::Sgd optimizer(model->parameters(), {.momentum = 0.9, .step = detect::step_options(DType::kBFloat16)});
  const detect::TrainingBatch pixels = make_batch(batch, imgsz);
  for (int step = 0; step < 2; ++step) {
    launches = {};
    detect::accumulate_gradients(*model, optimizer, upload(pixels, DType::kBFloat16));
    optimizer.step();
  }
  return launches;
}

TEST_F(OnAnH100, AYoloV8nStepHasAtMost350Kernels) {
  const LaunchCounts counts = launches_of_a_step("fused:0", "yolov8n", 16, 640);
  const auto [forward, data, weights] = counts.convolutions;
  std::cout << "Berth's kernels: " << counts.own << ", of them fused: " << counts.fused_forward << " forward and "
            << counts.fused_backward << " backward. Calls of cuBLASLt: " << counts.products
            << ", of cuDNN: " << forward + data + weights << ". In all: " << kernels_of(counts)
            << ". Without fusion: " << kernels_of(launches_of_a_step("unfused:0", "yolov8n", 16, 640)) << "\n"
            << testing::PrintToString(counts.shared) << "\n";
  EXPECT_LE(kernels_of(counts), 350);
}

TEST_F(OnAnH100, FusingTakesNoMoreMemory) {
  for (const auto& [architecture, batch] : {std::pair{"yolov8n", 16}, {"yolov8n", 64}, {"ssd-mobilenetv2", 16}}) {
    const detect::StepShape shape{.architecture = architecture, .dtype = DType::kBFloat16};
    const size_t fused = detect::MemoryEstimator(find_device("fused:0"), shape).peak_bytes(batch);
    const size_t separate = detect::MemoryEstimator(find_device("unfused:0"), shape).peak_bytes(batch);
    std::cout << architecture << " at batch " << batch << ": " << (fused >> 20) << " MiB, and " << (separate >> 20)
              << " without fusion\n";
    EXPECT_LE(fused, separate);
  }
}

// Gives the losses, and adds the gradients of a weighted sum of the logits. Those of the losses would not do: rounding
// decides which anchors they choose.
Tensor forward_and_backward(const detect::Detector& model, const detect::DeviceBatch& batch) {
  Random random(4);
  Tensor total = zeros({});
  const auto add = [&](const Tensor& logits) {
    total = total + sum(cast(logits, DType::kFloat32) * uniform(logits.shape(), -0.01F, 0.02F, random));
  };
  Tensor losses;
  if (const auto* yolo = dynamic_cast<const detect::Yolo*>(&model)) {
    const std::vector<DetectionLevel> levels = (*yolo)(batch.images);
    for (const DetectionLevel& level : levels)
      std::ranges::for_each(std::array{level.box_logits, level.class_logits}, add);
    losses = detection_loss(levels, batch.labels).detach();
  } else {
    const MultiboxOutput output = dynamic_cast<const detect::SsdMobileNetV2&>(model)(batch.images);
    for (const MultiboxLevel& level : output.levels)
      std::ranges::for_each(std::array{level.offsets, level.class_logits}, add);
    losses = multibox_loss(output, batch.labels).detach();
  }
  total.backward();
  return losses;
}

void expect_as_accurate_as_separate_kernels(const Device& device, const std::string& architecture) {
  const detect::TrainingBatch batch = make_batch(2, 96);
  // The losses, the gradients and the running statistics.
  const auto step = [&](const Device& where, DType dtype) {
    const DeviceScope on(where);
    seed_weights(0);
    const auto model = detect::make_detector(architecture, 80);
    const optim::Sgd optimizer(model->parameters(), {});
    const Tensor losses = forward_and_backward(*model, upload(batch, dtype));
    std::map<std::string, std::vector<float>> all;
    if (where.is_dry_run()) return all;
    all["losses"] = losses.to_vector();
    for (const Parameter& parameter : model->parameters()) {
      all[parameter.name] = (parameter.value.requires_grad() ? parameter.value.grad() : parameter.value).to_vector();
    }
    return all;
  };
  const auto exact = step(Device("cpu"), DType::kFloat32);
  const auto separate = step(find_device("unfused:0"), DType::kFloat16);
  reset_memory_stats(device);
  const auto fused = step(device, DType::kFloat16);
  for (const auto& [tensor, values] : exact) {
    EXPECT_LT(relative_distance(fused.at(tensor), values), 3 * relative_distance(separate.at(tensor), values) + 0x1p-9)
        << tensor;
  }

  // A dry run predicts the memory, though that step has also checked its kernels.
  const Device dry_run = dry_run_device(device);
  step(dry_run, DType::kFloat16);
  const auto peak = static_cast<double>(get_memory_info(device).peak);
  EXPECT_NEAR(static_cast<double>(get_memory_info(dry_run).peak), peak, 0.03 * peak);
}

class Detectors : public EmulatedTest, public testing::WithParamInterface<std::string> {};

TEST_P(Detectors, AreAsAccurateAsWithTheSeparateKernels) {
  if (GetParam() == "Gpu") {
    if (const auto reason = test::reason_to_skip_gpu()) GTEST_SKIP() << *reason;
  }
  for (const char* architecture : {"yolov8n", "ssd-mobilenetv2"}) {
    SCOPED_TRACE(architecture);
    expect_as_accurate_as_separate_kernels(find_device(GetParam() + ":0"), architecture);
  }
}

INSTANTIATE_TEST_SUITE_P(, Detectors, testing::Values("Fused", "Gpu"), [](const auto& info) { return info.param; });

}  // namespace
}  // namespace berth::kernels::cuda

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

// Four residual sums end chains that are too long to compute again, so their weight gradients get the saved slices.
TEST_F(OnAnH100, YoloV8lPacksFewSlicesForCudnn) {
  EXPECT_LE(launches_of_a_step("fused:0", "yolov8l", 16, 640).packed_slices, 4);
}

TEST_F(OnAnH100, SsdFusesItsDepthwiseLayers) {
  const LaunchCounts counts = launches_of_a_step("fused:0", "ssd-mobilenetv2", 16, 300);
  std::cout << kernels_of(counts) << " kernels, and "
            << kernels_of(launches_of_a_step("unfused:0", "ssd-mobilenetv2", 16, 300)) << " without fusion\n"
            << testing::PrintToString(counts.shared) << "\n";
  // Two of its 33 have so few pixels that their tiles would be nearly empty.
  EXPECT_LE(counts.direct, 2 * 3);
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

// For each level, what makes SSD's loss mine the same negatives again: a high background logit for all other anchors.
using MiningShifts = std::vector<std::vector<float>>;

MiningShifts shifts_to_repeat_mining(MultiboxOutput output, const BoxLabels& labels) {
  for (MultiboxLevel& level : output.levels) {
    level.offsets = level.offsets.detach();
    level.class_logits = level.class_logits.detach().set_requires_grad();
  }
  sum(multibox_loss(output, labels)).backward();
  MiningShifts all;
  for (const MultiboxLevel& level : output.levels) {
    const std::vector<float> gradient = level.class_logits.grad().to_vector();
    const size_t logits = level.class_logits.size(3) / level.shapes.size();
    std::vector<float>& shifts = all.emplace_back(gradient.size());
    for (size_t i = 0; i < shifts.size(); i += logits) shifts[i] = gradient[i] == 0 ? 100 : 0;
  }
  return all;
}

// Gives the losses, and adds gradients. Rounding decides which anchors a loss chooses, and one other anchor changes the
// gradients of its level's head by far more than rounding does. So SSD's loss is made to mine the negatives of the
// first call, and YOLO's gradients are those of a weighted sum of the logits.
Tensor forward_and_backward(const detect::Detector& model, const detect::DeviceBatch& batch, MiningShifts& shifts) {
  if (const auto* ssd = dynamic_cast<const detect::SsdMobileNetV2*>(&model)) {
    MultiboxOutput output = (*ssd)(batch.images);
    if (shifts.empty()) shifts = shifts_to_repeat_mining(output, batch.labels);
    for (size_t i = 0; i < shifts.size(); ++i) {
      Tensor& logits = output.levels[i].class_logits;
      const Tensor shift = from_bytes(std::as_bytes(std::span(shifts[i])), logits.shape(), DType::kFloat32);
      logits = logits + cast(shift, logits.dtype());
    }
    const Tensor losses = multibox_loss(output, batch.labels);
    sum(losses).backward();
    return losses.detach();
  }
  Random random(4);
  Tensor total = zeros({});
  const std::vector<DetectionLevel> levels = dynamic_cast<const detect::Yolo&>(model)(batch.images);
  for (const DetectionLevel& level : levels) {
    for (const Tensor& logits : {level.box_logits, level.class_logits}) {
      total = total + sum(cast(logits, DType::kFloat32) * uniform(logits.shape(), -0.01F, 0.02F, random));
    }
  }
  Tensor losses = detection_loss(levels, batch.labels).detach();
  total.backward();
  return losses;
}

void expect_as_accurate_as_separate_kernels(const Device& device, const std::string& architecture) {
  const detect::TrainingBatch batch = make_batch(2, 96);
  MiningShifts shifts;
  // The losses, the gradients and the running statistics.
  const auto step = [&](const Device& where, DType dtype) {
    const DeviceScope on(where);
    seed_weights(0);
    const auto model = detect::make_detector(architecture, 80);
    const optim::Sgd optimizer(model->parameters(), {});
    const Tensor losses = forward_and_backward(*model, upload(batch, dtype), shifts);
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

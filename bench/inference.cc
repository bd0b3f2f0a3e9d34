// YOLOv8n on one image, from pixels in memory to boxes. bench/peers/peer_inference.py runs this beside its peers.
#include "berth/detect/inference.h"

#include <benchmark/benchmark.h>

#include <cstdlib>
#include <random>

namespace berth::detect {
namespace {

// A square BGR image of 720 pixels, so that resizing is timed too. The weights are random, unless
// BERTH_BENCH_WEIGHTS names a file.
void yolov8n(benchmark::State& state) {
  const char* weights = std::getenv("BERTH_BENCH_WEIGHTS");
  const Model model = weights != nullptr ? load_model(weights) : Model{make_detector("yolov8n", 80)};
  model.detector->set_training(false);
  const Predictor predictor(model);
  constexpr int kSide = 720;
  std::vector<uint8_t> pixels(size_t{3} * kSide * kSide);
  std::ranges::generate(pixels, std::minstd_rand());
  const ImageView image{.pixels = pixels.data(), .size = {kSide, kSide}, .order = ChannelOrder::kBgr};
  const PredictOptions options{.imgsz = static_cast<int>(state.range(0))};
  predictor(image, options);  // Folds the weights.
  for ([[maybe_unused]] auto iteration : state) benchmark::DoNotOptimize(predictor(image, options));
}
BENCHMARK(yolov8n)
    ->Arg(320)
    ->Arg(640)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond)
    ->MinTime(0.1)
    ->Repetitions(5)
    ->ReportAggregatesOnly();

}  // namespace
}  // namespace berth::detect

BENCHMARK_MAIN();

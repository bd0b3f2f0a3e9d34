// YOLOv8n on one image, from float32 pixels to decoded boxes and scores. bench/peers/peer_inference.py is its twin.
#include <benchmark/benchmark.h>

#include "berth/berth.h"
#include "berth/detect/detector.h"

namespace berth {
namespace {

void yolov8n(benchmark::State& state) {
  const auto detector = detect::make_detector("yolov8n", 80);
  detector->set_training(false);
  Random random(0);
  const Tensor image = uniform({1, state.range(0), state.range(0), 3}, 0, 1, random);
  for ([[maybe_unused]] auto iteration : state) detector->detect(image).boxes.device().synchronize();
}
BENCHMARK(yolov8n)
    ->Arg(320)
    ->Arg(640)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond)
    ->MinWarmUpTime(0.3)
    ->MinTime(0.3)
    ->Repetitions(7)
    ->ReportAggregatesOnly();

}  // namespace
}  // namespace berth

BENCHMARK_MAIN();

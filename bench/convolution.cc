// The convolution kernels on the default device, on layers of YOLOv8 and MobileNetV2. FLOP counts are those of the
// direct algorithm, so Winograd layers can show more than the hardware's peak.
#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include "berth/berth.h"
#include "berth/kernels/backend.h"
#include "berth/kernels/kernel.h"

namespace berth {
namespace {

struct Layer {
  int size;
  int in;
  int out;
  int kernel;
  int stride;
  int groups = 1;
};

constexpr int kBatch = 8;
constexpr Layer kLayers[] = {{640, 3, 16, 3, 2},   {320, 16, 32, 3, 2},  {160, 16, 16, 3, 1},      {160, 48, 32, 1, 1},
                             {160, 32, 64, 3, 2},  {80, 32, 32, 3, 1},   {80, 64, 64, 3, 1},       {80, 80, 80, 3, 1},
                             {80, 192, 64, 1, 1},  {40, 64, 64, 3, 1},   {40, 128, 256, 3, 2},     {20, 128, 128, 3, 1},
                             {20, 384, 256, 1, 1}, {20, 256, 256, 3, 1}, {75, 144, 144, 3, 1, 144}};

enum class Pass { kForward, kDataGradient, kWeightGradient };

// Noise in the device's memory.
class Operand {
 public:
  Operand(const Device& device, int64_t rows, int64_t cols)
      : allocator_(device.allocator()), block_(allocator_.allocate(rows * cols * sizeof(float))), cols_(cols) {
    Random random(0);
    std::vector<float> values(rows * cols);
    for (float& value : values) value = random.uniform(-1, 1);
    device.backend().upload(block_.data, values.data(), values.size() * sizeof(float));
  }
  ~Operand() { allocator_.deallocate(block_); }
  Operand(const Operand&) = delete;
  Operand& operator=(const Operand&) = delete;

  float* data() const { return static_cast<float*>(block_.data); }
  kernels::Matrix matrix() const { return {{block_.data}, cols_}; }

 private:
  Allocator& allocator_;
  Block block_;
  int64_t cols_;
};

void time_layer(benchmark::State& state, const Layer& layer, Pass pass) {
  const Device device = current_device();
  const int out_size = (layer.size + layer.stride - 1) / layer.stride;
  const int64_t pixels = int64_t{kBatch} * out_size * out_size;
  const int64_t depth = layer.kernel * layer.kernel * layer.in / layer.groups;
  const Operand x(device, kBatch * layer.size * layer.size, layer.in);
  const Operand weights(device, layer.out, depth);
  const Operand y(device, pixels, layer.out);
  const kernels::ConvAxis axis{layer.size, out_size, layer.kernel, layer.stride, layer.kernel / 2};
  const kernels::ConvShape shape{kBatch, layer.in, layer.out, layer.groups, axis, axis};
  for ([[maybe_unused]] auto iteration : state) {
    if (pass == Pass::kForward) {
      device.launch(kernels::ConvForward{shape, x.matrix(), {weights.data()}, nullptr, y.matrix()});
    } else if (pass == Pass::kDataGradient) {
      device.launch(kernels::ConvDataGradient{shape, y.matrix(), {weights.data()}, x.matrix()});
    } else {
      device.launch(kernels::ConvWeightGradient{shape, x.matrix(), y.matrix(), weights.data()});
    }
    device.synchronize();
  }
  state.counters["FLOP"] = {2.0 * static_cast<double>(pixels * depth * layer.out),
                            benchmark::Counter::kIsIterationInvariantRate};
}

}  // namespace
}  // namespace berth

int main(int argc, char** argv) {
  using berth::Pass;
  for (const berth::Layer& layer : berth::kLayers) {
    for (const auto& [name, pass] :
         {std::pair{"forward", Pass::kForward}, {"data", Pass::kDataGradient}, {"weights", Pass::kWeightGradient}}) {
      const std::string title = fmt::format("{}px/{}to{}/k{}/s{}/g{}/{}", layer.size, layer.in, layer.out, layer.kernel,
                                            layer.stride, layer.groups, name);
      benchmark::RegisterBenchmark(title.c_str(), berth::time_layer, layer, pass)
          ->UseRealTime()
          ->Unit(benchmark::kMillisecond);
    }
  }
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}

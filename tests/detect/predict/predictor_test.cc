// Predicting on pixels in memory, with folded weights.
#include <thread>

#include "berth/core/ops/elementwise.h"
#include "berth/core/ops/layout.h"
#include "berth/host/thread_pool.h"
#include "tests/detect/predict/fixture.h"
#include "tests/support/test_device.h"

namespace berth::detect {
namespace {

class Predicting : public ::testing::Test {
 protected:
  DeviceScope on_{"cpu"};
  Model model_ = colour_model();
  Predictor predictor_{model_};
  Image wide_ = red_box({128, 64}, {96, 32, 128, 64});
  Image tall_ = red_box({16, 32}, {8, 0, 16, 8});
};

TEST_F(Predicting, GivesBoxesInTheCallersPixelsWhateverTheirLayout) {
  EXPECT_EQ(text_of(predictor_(wide_.view())), "0: 96 32 128 64; ");
  EXPECT_EQ(text_of(predictor_(wide_.view(), {.rect = false})), "0: 96 32 128 64; ");
  EXPECT_EQ(predictor_(wide_.view(), {.imgsz = 64}).size(), 4);
  EXPECT_EQ(text_of(predictor_({wide_.at(0, 0), wide_.size(), 0, ChannelOrder::kBgr})), "1: 96 32 128 64; ");
  EXPECT_EQ(text_of(predictor_({tall_.at(0, 0), tall_.size(), 0, ChannelOrder::kBgr})), "1: 8 0 16 8; ");
  // Its right half, and all of it from the bottom up.
  EXPECT_EQ(text_of(predictor_({wide_.at(64, 0), {64, 64}, 384}, {.imgsz = 16})), "0: 32 32 64 64; ");
  EXPECT_EQ(text_of(predictor_({wide_.at(0, 63), wide_.size(), -384})), "0: 96 0 128 32; ");
  EXPECT_EQ(text_of(predictor_(wide_.view(), {.classes = {1}})), "");
  EXPECT_EQ(predictor_.classes(), (std::vector<std::string>{"red", "1"}));

  const Model stretching = colour_model(true);
  EXPECT_EQ(text_of(Predictor(stretching)(red_box({128, 32}, {32, 8, 64, 16}).view())), "0: 32 8 64 16; ");
}

TEST_F(Predicting, TakesABatchOfMixedSizesInItsOrder) {
  const Image other = red_box({64, 32}, {0, 0, 16, 16});
  const auto found = predictor_(std::vector{wide_.view(), tall_.view(), other.view()});
  ASSERT_EQ(found.size(), 3);
  EXPECT_EQ(text_of(found[0]) + text_of(found[1]) + text_of(found[2]), "0: 96 32 128 64; 0: 8 0 16 8; 0: 0 0 16 16; ");
  EXPECT_TRUE(predictor_(std::vector<ImageView>()).empty());
}

TEST_F(Predicting, RefusesBadViewsAndOptions) {
  EXPECT_ERROR(InvalidArgument, predictor_(ImageView{nullptr, {4, 4}}), "null pointer");
  EXPECT_ERROR(InvalidArgument, predictor_({wide_.at(0, 0), {0, 4}}), "0x4");
  EXPECT_ERROR(InvalidArgument, predictor_({wide_.at(0, 0), {128, 64}, 128}), "stride is 128", "384");
  EXPECT_ERROR(InvalidArgument, predictor_(wide_.view(), {.conf = 2}), "conf is 2");
  EXPECT_ERROR(InvalidArgument, predictor_(wide_.view(), {.classes = {2}}), "classes is 2");
  EXPECT_ERROR(InvalidArgument, Predictor(Model()), "no detector");
}

TEST_F(Predicting, LeavesTheModelAloneAndFollowsItsChanges) {
  const StateDict state = model_.detector->state_dict();
  const std::vector<float> before = state.at("conv.weight").to_vector();
  EXPECT_EQ(predictor_(tall_.view()).size(), 1);
  EXPECT_EQ(state.at("conv.weight").to_vector(), before);
  EXPECT_TRUE(model_.detector->training());
  state.at("bn.running_mean").detach().fill(-128);
  EXPECT_EQ(predictor_(tall_.view()).size(), 8);
}

TEST_F(Predicting, ServesSeveralThreads) {
  for (const bool training : {true, false}) {
    model_.detector->set_training(training);
    const Predictor fresh(model_);
    std::atomic<int> right = 0;
    const auto work = [&](const Image& image, const char* expected) {
      for (int i = 0; i < 20; ++i) right += text_of(fresh(image.view())) == expected ? 1 : 0;
    };
    std::thread other([&] { work(wide_, "0: 96 32 128 64; "); });
    work(tall_, "0: 8 0 16 8; ");
    other.join();
    EXPECT_EQ(right, 40);
  }
}

TEST_F(Predicting, HoldsNoMoreMemoryAfterImagesOfManySizes) {
  const Allocator& allocator = current_device().allocator();
  predictor_(wide_.view());
  const size_t held = allocator.stats().in_use;
  for (int side = 1; side < 60; ++side) predictor_(Image({side, 60 - side}).view(), {.imgsz = 8 * (1 + side % 7)});
  EXPECT_EQ(allocator.stats().in_use, held);
}

TEST_F(Predicting, ReplaysAsAGraphOnTheModelsDevice) {
  const Device device = test::test_device();
  const Model model = [&] {
    const DeviceScope on(device);
    return colour_model();
  }();
  const Predictor predictor(model);
  for (int i = 0; i < 16; ++i) {
    const auto left = static_cast<float>(8 * (i % 4));
    const std::vector<Detection> found = predictor(red_box({32, 32}, {left, 0, left + 8, 8}).view());
    ASSERT_EQ(found.size(), 1);
    EXPECT_EQ(found[0].box.x0, left);
  }
  EXPECT_GE(predictor.capture_stats().graph_replays, 10);
  // One graph, and the kernel that writes the result.
  EXPECT_LE(predictor.capture_stats().launches, 2);
}

float largest_difference(const Tensor& a, const Tensor& b) {
  const std::vector<float> differences = abs(cast(a, DType::kFloat32) - cast(b, DType::kFloat32)).to_vector();
  const auto is_nan = [](float value) { return std::isnan(value); };
  return std::ranges::any_of(differences, is_nan) ? INFINITY : std::ranges::max(differences);
}

struct Layer {
  int side, in, out, kernel, stride, groups;
};

TEST(FoldedWeights, GiveTheSeparateOpsResultsInEachKindOfLayer) {
  Random random(1);
  const NoGradScope no_grad;
  // Direct, Winograd with large and with small images, pointwise, depthwise and grouped.
  for (const Layer layer : {Layer{18, 3, 10, 3, 2, 1},
                            {42, 16, 24, 3, 1, 1},
                            {17, 96, 80, 3, 1, 1},
                            {7, 20, 70, 1, 1, 1},
                            {9, 19, 19, 3, 1, 19},
                            {6, 8, 40, 3, 1, 2}}) {
    for (const auto& [device, dtype] : {std::pair{Device("cpu"), DType::kFloat32},
                                        {Device("cpu"), DType::kBFloat16},
                                        {test::test_device(), DType::kFloat32}}) {
      if (device.type() != "CPU" && layer.side > 10) continue;
      const DeviceScope on(device);
      const auto values = [&](const Shape& shape, float low = -1) { return uniform(shape, low, 1, random); };
      const int depth = layer.in / layer.groups;
      const Tensor weights = values({layer.out, layer.kernel, layer.kernel, depth}) / std::sqrt(4.0F * depth);
      const Tensor bias = values({layer.out});
      const Tensor gamma = values({layer.out});
      const Tensor beta = values({layer.out});
      const ChannelStatistics running{values({layer.out}), values({layer.out}, 0.5F)};
      const auto run = [&](const Tensor& x, const Tensor& residual) {
        const Tensor y = conv2d(x, weights, bias, {layer.stride, layer.kernel / 2, 1, layer.groups});
        const Tensor wider = zeros({y.size(0), y.size(1), y.size(2), layer.out + 6}, x.dtype());
        batch_norm(y, gamma, beta, running,
                   {.training = false,
                    .activation = Activation::kSilu,
                    .residual = residual,
                    .into = slice(wider, 3, 2, layer.out + 2)});
        // The convolution's own result is still there for whoever reads it.
        return concat({wider, batch_norm(y, gamma, beta, running, {.training = false}), y}, 3);
      };
      const FoldedWeights folded;
      for (const int side : {layer.side, layer.side, 4}) {
        const Tensor x = cast(values({1 + side % 2, side, side, layer.in}), dtype);
        const Tensor residual = cast(values({x.size(0), side / layer.stride, side / layer.stride, layer.out}), dtype);
        const Tensor expected = run(x, residual);
        const FoldedWeights::Scope scope(folded);
        // Values reach 4 or more, where bfloat16's steps are 1/32.
        EXPECT_LT(largest_difference(run(x, residual), expected), dtype == DType::kFloat32 ? 3e-5 : 0.07)
            << device.name() << ' ' << to_string(dtype) << ' ' << layer.in << ' ' << side;
      }
    }
  }
}

TEST(FoldedWeights, GiveTheSameBitsOnAnyNumberOfThreads) {
  const DeviceScope on("cpu");
  Random random(3);
  // Five lines of Winograd tiles: threads cut them in the middle, and more than five also share the channels.
  const Tensor x = uniform({1, 18, 19, 32}, -1, 1, random);
  const Tensor weights = uniform({72, 3, 3, 32}, -1, 1, random);
  const Tensor ones = full({72}, 1);
  const FoldedWeights folded;
  const FoldedWeights::Scope scope(folded);
  const auto run = [&](int threads) {
    const int before = num_threads();
    set_num_threads(threads);
    const Tensor y = batch_norm(conv2d(x, weights, {}, {.padding = 1}), ones, ones, {ones, ones},
                                {.training = false, .activation = Activation::kSilu});
    set_num_threads(before);
    return y.to_vector();
  };
  const std::vector<float> alone = run(1);
  for (const int threads : {2, 3, 10, 16}) EXPECT_TRUE(run(threads) == alone) << threads;
}

TEST(FoldedWeights, MakeAConvolutionAndItsBatchNormTwoLaunches) {
  const DeviceScope on(test::test_device());
  const Model model = colour_model();
  const Tensor images = full({1, 8, 8, 3}, 1);
  const auto launches = [&] {
    const size_t before = test::counts(images.device()).launches;
    model.detector->detect(images);
    return test::counts(images.device()).launches - before;
  };
  const size_t separate = launches();
  const FoldedWeights folded;
  const FoldedWeights::Scope scope(folded);
  launches();
  EXPECT_EQ(launches(), separate - 1);
}

TEST(FoldedWeights, LeaveTheBundledDetectorsResultsAsTheyAre) {
  const DeviceScope on("cpu");
  Random random(2);
  const Tensor images = uniform({1, 64, 96, 3}, 0, 1, random);
  for (const char* name : {"yolov8n", "yolo26n", "ssd-mobilenetv2"}) {
    seed_weights(0);  // Otherwise the weights would depend on which tests ran before.
    const auto detector = make_detector(name, 3);
    const DecodedDetections expected = detector->detect(images);
    const FoldedWeights folded;
    const FoldedWeights::Scope scope(folded);
    detector->detect(images);
    const DecodedDetections found = detector->detect(images);
    EXPECT_LT(largest_difference(found.boxes, expected.boxes), 1e-3) << name;
    EXPECT_LT(largest_difference(found.scores, expected.scores), 1e-6) << name;
  }
}

}  // namespace
}  // namespace berth::detect

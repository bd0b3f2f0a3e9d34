// The emulated GPUs that the tests of fusion compare.
#pragma once

#include <gtest/gtest.h>

#include "berth/host/log.h"
#include "placement/platform.h"
#include "tests/support/emulated_gpu/emulated_gpu.h"
#include "tests/support/emulated_gpu/h100.h"

namespace berth::kernels::cuda {

// Of all these devices.
inline LaunchCounts launches;
// These are called after each fused or direct kernel of "faulty:0".
inline std::function<void(const FusedCall&)> fault;
inline std::function<void(const DirectConv&)> direct_fault;

// "fused:0" is an H100, and "unfused:0" is one without the fused kernels. On "contrary:0", tuning always finds
// the fixed rule wrong. Any other name gives that device.
inline Device find_device(std::string_view name) {
  [[maybe_unused]] static const bool registered = [] {
    register_platform(emulated_platform("FUSED", {.counts = &launches}));
    register_platform(emulated_platform("UNFUSED", {.card = {}, .counts = &launches}));
    register_platform(
        emulated_platform("FAULTY", {.counts = &launches,
                                     .after_fused = [](const FusedCall& call) { fault(call); },
                                     .after_direct = [](const DirectConv& kernel) { direct_fault(kernel); }}));
    register_platform(emulated_platform(
        "CONTRARY", {.counts = &launches, .fastest = [](const std::string& /*name*/) { return size_t{1}; }}));
    return true;
  }();
  return Device(name);
}

// The libraries add memsets and reductions of their own. In the trace of an unfused YOLOv8n step on an H100, 72 calls
// of cuBLASLt were 86 kernels, and the 38 calls of cuDNN in each direction were 43, 54 and 97. No trace has an
// attention. It counts as a memset and a kernel, and its gradient also as the sums of dy * y and the product that gives
// dq.
inline double kernels_of(const LaunchCounts& counts) {
  const auto [forward, data, weights] = counts.convolutions;
  return counts.own + counts.products * 86.0 / 72 + (forward * 43.0 + data * 54.0 + weights * 97.0) / 38 +
         counts.attention_forward * 2 + counts.attention_backward * 4;
}

// A fused kernel that fails its check only warns, so these tests fail on any warning.
class EmulatedTest : public testing::Test {
 protected:
  ~EmulatedTest() override { set_log_sink(outer_); }

  void SetUp() override {
    if (!cudnn_plans()) GTEST_SKIP() << kCudnnNeedsDriver;
    launches = {};
  }

 private:
  LogSink outer_ = set_log_sink([](LogLevel level, std::string_view text) {
    if (level != LogLevel::kInfo) ADD_FAILURE() << text;
  });
};

}  // namespace berth::kernels::cuda

// golden.txt holds Ultralytics' results for the default ParityCase. `compare.py --golden` writes it.
#include <gtest/gtest.h>

#include <cmath>
#include <fstream>

#include "berth/berth.h"
#include "step.h"

namespace berth::testing {
namespace {

class Parity : public ::testing::TestWithParam<std::string> {};

TEST_P(Parity, LossesAndGradientsMatchUltralytics) {
  if (list_physical_devices(GetParam()).empty()) GTEST_SKIP() << "no " << GetParam() << " here";
  const DeviceScope on(GetParam());
  const StateDict step = run_parity_step({});
  std::ifstream golden(BERTH_SOURCE_DIR "/tests/parity/golden.txt");
  for (const float loss : step.at("losses").to_vector()) {
    double expected = 0;
    ASSERT_TRUE(golden >> expected);
    EXPECT_NEAR(loss, expected, 1e-4 * expected);
  }

  int compared = 0;
  std::string name;
  for (double norm = 0, projection = 0; golden >> name >> norm >> projection; ++compared) {
    double squares = 0;
    double along = 0;
    double index = 0;
    for (const double value : step.at(name).to_vector()) {
      squares += value * value;
      along += value * std::sin(index * index);
      ++index;
    }
    EXPECT_NEAR(std::sqrt(squares), norm, 1e-3 * norm) << name;
    EXPECT_NEAR(along, projection, 1e-3 * norm) << name;
  }
  EXPECT_EQ(compared, 183);
}

INSTANTIATE_TEST_SUITE_P(Devices, Parity, ::testing::Values("CPU", "GPU"), [](const auto& info) { return info.param; });

}  // namespace
}  // namespace berth::testing

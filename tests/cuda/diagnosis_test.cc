// What a user is told when no GPU can be used. Whatever this machine can bring about is brought about for real.
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "berth/allocator/error.h"
#include "berth/kernels/backend.h"
#include "status.h"

namespace berth::kernels::cuda {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

bool has_driver() { return Circumstances::current().driver_version != 0; }

TEST(Explain, TellsAnOldDriverFromNone) {
  EXPECT_THAT(explain(cudaErrorInsufficientDriver, {0, 13000}), HasSubstr("no NVIDIA driver"));
  EXPECT_THAT(explain(cudaErrorInsufficientDriver, {12040, 13000}),
              AllOf(HasSubstr("up to 12.4"), HasSubstr("built with 13.0"), HasSubstr("driver 580")));
  EXPECT_THAT(explain(cudaErrorInsufficientDriver, {11080, 12060}), HasSubstr("driver 525"));
}

TEST(Explain, ShowsTheVariableThatHidesDevices) {
  EXPECT_THAT(explain(cudaErrorNoDevice, {13000, 13000}), testing::Not(HasSubstr("CUDA_VISIBLE_DEVICES")));
  EXPECT_THAT(explain(cudaErrorNoDevice, {13000, 13000, ""}), HasSubstr("CUDA_VISIBLE_DEVICES=\"\""));
  EXPECT_THAT(explain(cudaErrorInvalidDevice, {13000, 13000, "0,0"}), HasSubstr("CUDA_VISIBLE_DEVICES=\"0,0\""));
}

TEST(Explain, GivesEachStartUpFailureAFix) {
  const std::pair<int, const char*> fixes[] = {{2, "nvidia-smi"},
                                               {3, "/dev/nvidia"},
                                               {34, "LD_LIBRARY_PATH"},
                                               {46, "Choose another"},
                                               {100, "nvidia-smi"},
                                               {101, "berth devices"},
                                               {209, "CMAKE_CUDA_ARCHITECTURES"},
                                               {222, "Upgrade the driver"},
                                               {304, "/dev/nvidia"},
                                               {802, "fabricmanager"},
                                               {803, "Reboot"},
                                               {804, "cuda-compat"},
                                               {805, "mps-control"},
                                               {999, "/dev/nvidia"}};
  for (const auto& [number, fix] : fixes) {
    const auto code = static_cast<cudaError_t>(number);
    EXPECT_THAT(explain(code, {13000, 13000}), AllOf(HasSubstr(fix), HasSubstr(cudaGetErrorName(code))));
  }
  EXPECT_EQ(explain(cudaErrorInvalidValue, {}), "invalid argument (cudaErrorInvalidValue)");
}

TEST(Diagnosis, NoDriver) {
  if (has_driver()) GTEST_SKIP() << "this machine has an NVIDIA driver";
  const auto platform = load_cuda_platform();
  EXPECT_EQ(platform->type(), "GPU");
  EXPECT_THAT([&] { platform->discover(); }, ThrowsMessage<DeviceError>(HasSubstr("no NVIDIA driver was found")));
  EXPECT_THAT([&] { platform->open(0); }, ThrowsMessage<DeviceError>(HasSubstr("no NVIDIA driver was found")));
}

// Runs discovery in a new process, with a folder of the test's own first on the library path.
class FreshProcess : public testing::Test {
 protected:
  FreshProcess() { fs::create_directories(folder_); }
  ~FreshProcess() override { fs::remove_all(folder_); }

  void expect_refusal(const std::string& pattern, const char* visible_devices = nullptr) const {
    const auto discover = [&] {
      const char* path = std::getenv("LD_LIBRARY_PATH");
      setenv("LD_LIBRARY_PATH", fmt::format("{}:{}", folder_.string(), path != nullptr ? path : bin_.c_str()).c_str(),
             1);
      if (visible_devices != nullptr) setenv("CUDA_VISIBLE_DEVICES", visible_devices, 1);
      dup2(STDERR_FILENO, STDOUT_FILENO);
      execl((bin_ / "cuda_discover").c_str(), "cuda_discover", nullptr);
    };
    EXPECT_EXIT(discover(), testing::ExitedWithCode(3), pattern);
  }

  const fs::path bin_ = fs::canonical("/proc/self/exe").parent_path();
  const fs::path lib_ = bin_.parent_path() / "lib";
  const fs::path folder_ = fs::path(testing::TempDir()) / fmt::format("berth_cuda_test_{}", getpid());
};

TEST_F(FreshProcess, StubInPlaceOfTheDriver) {
  if (!fs::exists(BERTH_DRIVER_STUB)) GTEST_SKIP() << "the toolkit's stub is not at " << BERTH_DRIVER_STUB;
  fs::create_symlink(BERTH_DRIVER_STUB, folder_ / "libcuda.so.1");
  expect_refusal("stub was loaded.*Remove the stubs folder");
}

TEST_F(FreshProcess, HiddenDevices) {
  if (!has_driver()) GTEST_SKIP() << "this machine has no NVIDIA driver";
  expect_refusal("no GPU is visible with CUDA_VISIBLE_DEVICES=\"-1\"", "-1");
}

TEST_F(FreshProcess, BuiltWithoutCuda) {
  fs::copy_file(lib_ / "libberth.so", folder_ / "libberth.so");
  expect_refusal("built without CUDA");
}

// A copy of the module asks for a version of cuDNN that does not exist.
TEST_F(FreshProcess, MissingLibrary) {
  fs::copy_file(lib_ / "libberth.so", folder_ / "libberth.so");
  std::string module(fs::file_size(lib_ / "libberth_cuda.so"), '\0');
  std::ifstream(lib_ / "libberth_cuda.so", std::ios::binary).read(module.data(), std::ssize(module));
  const size_t needed = module.find("libcudnn.so.9");
  ASSERT_NE(needed, std::string::npos);
  std::ofstream(folder_ / "libberth_cuda.so", std::ios::binary) << module.replace(needed, 13, "libcudnn.so.0");
  expect_refusal("libcudnn.so.0: cannot open shared object file.*LD_LIBRARY_PATH");
}

}  // namespace
}  // namespace berth::kernels::cuda

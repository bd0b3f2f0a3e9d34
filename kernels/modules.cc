#include <dlfcn.h>
#include <fmt/core.h>

#include <cstdlib>
#include <filesystem>

#include "berth/allocator/error.h"
#include "berth/kernels/backend.h"

namespace berth::kernels {
namespace {

// Resolved at load time, before the program can change its working directory.
const std::filesystem::path& library_folder() {
  static const std::filesystem::path folder = [] {
    Dl_info library{};
    dladdr(reinterpret_cast<const void*>(&library_folder), &library);
    std::error_code ignored;
    return std::filesystem::canonical(library.dli_fname, ignored).parent_path();
  }();
  return folder;
}
[[maybe_unused]] const auto& resolved_at_load = library_folder();

std::filesystem::path module_path(std::string_view name) {
  return library_folder() / fmt::format("libberth_{}.so", name);
}

std::unique_ptr<Platform> load(const std::filesystem::path& path) {
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) {
    throw DeviceError(fmt::format("cannot load {}: {}. Install what is missing, or add its folder to LD_LIBRARY_PATH",
                                  path.string(), dlerror()));
  }
  auto* create = reinterpret_cast<decltype(&berth_platform_1)>(dlsym(module, "berth_platform_1"));
  if (create == nullptr) throw DeviceError(fmt::format("{} belongs to another version of Berth", path.string()));
  return std::unique_ptr<Platform>(create());
}

// Best first.
std::vector<std::string_view> supported_instruction_sets() {
  std::vector<std::string_view> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.emplace_back("avx512");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.emplace_back("avx2");
#endif
  sets.emplace_back("baseline");
  return sets;
}

}  // namespace

std::unique_ptr<Platform> load_cpu_platform() {
  const char* variable = std::getenv("BERTH_CPU_ISA");
  const std::string_view asked = variable != nullptr ? variable : "";
  for (const std::string_view set : supported_instruction_sets()) {
    const auto path = module_path(fmt::format("cpu_{}", set));
    if ((asked.empty() || asked == set) && std::filesystem::exists(path)) return load(path);
  }
  throw DeviceError(fmt::format("{} has no CPU kernels that this processor can run{}", library_folder().string(),
                                asked.empty() ? "" : fmt::format(" with BERTH_CPU_ISA={}", asked)));
}

std::unique_ptr<Platform> load_cuda_platform() {
  const auto path = module_path("cuda");
  if (!std::filesystem::exists(path)) {
    throw DeviceError(
        fmt::format("Berth was built without CUDA ({} is missing). Install the CUDA toolkit and cuDNN, and build again",
                    path.string()));
  }
  return load(path);
}

}  // namespace berth::kernels

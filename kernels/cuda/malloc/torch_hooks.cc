#include "kernels/cuda/malloc/torch_hooks.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include "kernels/cuda/malloc/heap.h"

namespace berth::kernels::cuda {
namespace {

// c10::OutOfMemoryError, found at run time so that one build of Berth serves every version of PyTorch. That class adds
// no member to c10::Error, whose constructor PyTorch exports.
class TorchOutOfMemory {
 public:
  void find_in(const char* library) {
    void* loaded = dlopen(library, RTLD_NOW | RTLD_NOLOAD);
    if (loaded != nullptr) {
      type_ = static_cast<std::type_info*>(dlsym(loaded, "_ZTIN3c1016OutOfMemoryErrorE"));
      // c10::Error::Error(c10::SourceLocation, std::string)
      construct_ = reinterpret_cast<decltype(construct_)>(
          dlsym(loaded, "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"));
    }
    if (type_ != nullptr && construct_ != nullptr) return;
    throw InvalidArgument(
        "this build of PyTorch does not export its out-of-memory exception in the C++11 ABI. Berth's allocator needs "
        "PyTorch 2.7 or newer");
  }

  [[noreturn]] void raise(const char* message) const {
    constexpr size_t kAmpleSize = 4096;  // c10::Error has about 150 bytes.
    void* error = abi::__cxa_allocate_exception(kAmpleSize);
    construct_(error, {"berth_torch_malloc", "libberth_malloc", 0}, message);
    abi::__cxa_throw(error, type_, [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
  }

 private:
  struct SourceLocation {
    const char* function;
    const char* file;
    uint32_t line;
  };

  std::type_info* type_ = nullptr;
  void (*construct_)(void* self, SourceLocation where, std::string message) = nullptr;
};

TorchOutOfMemory torch_out_of_memory;

}  // namespace

berth_status berth_torch_attach(const char* library) {
  return status_of([&] { torch_out_of_memory.find_in(library); });
}

void* berth_torch_malloc(size_t bytes, int device, cudaStream_t stream) {
  try {
    return Heap::of_process().allocate(bytes, device, stream);
  } catch (const OutOfMemory& error) {
    // Programs and libraries look for these words when they retry with a smaller batch.
    torch_out_of_memory.raise((std::string("CUDA out of memory. ") + error.what()).c_str());
  }
}

void berth_torch_free(void* pointer, size_t /*bytes*/, int /*device*/, cudaStream_t /*stream*/) {
  Heap::of_process().deallocate(pointer);
}

void berth_torch_record_stream(void* pointer, cudaStream_t stream) {
  Heap::of_process().record_stream(pointer, stream);
}

void berth_torch_empty_cache() { Heap::of_process().empty_cache(); }

void berth_torch_set_memory_fraction(double /*fraction*/, int /*device*/) {
  throw InvalidArgument("Berth's allocator is in use, so give the fraction to use_in_torch(memory_fraction=...)");
}

void berth_torch_begin_pool(int device, TorchPoolId id, std::function<bool(cudaStream_t)> covers) {
  Heap::of_process().begin_pool(device, id, std::move(covers));
}

void berth_torch_end_pool(int device, TorchPoolId id) { Heap::of_process().end_pool(device, id); }

void berth_torch_release_pool(int device, TorchPoolId id) { Heap::of_process().release_pool(device, id); }

}  // namespace berth::kernels::cuda

// Stands in for libcuda.so.1 while cuDNN plans for a described card. cuDNN offers the engines that compile their
// kernels at run time only beside a driver, and a plan's last step is to load the compiled code. This accepts that
// code.

namespace {

constexpr int kNotSupported = 801;
int handle = 0;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are the driver's names.
extern "C" {

int cuLibraryLoadData(void** library) {
  *library = &handle;
  return 0;
}

int cuLibraryGetKernel(void** kernel) {
  *kernel = &handle;
  return 0;
}

int cuGetErrorString(int /*error*/, const char** text) {
  *text = "";
  return 0;
}

int cuLibraryUnload() { return 0; }
int cuKernelGetAttribute() { return 0; }
int cuKernelSetAttribute() { return 0; }

// cuDNN only wants these to exist.
int cuCtxGetCurrent() { return kNotSupported; }
int cuCtxGetLimit() { return kNotSupported; }
int cuCtxPopCurrent() { return kNotSupported; }
int cuCtxPushCurrent() { return kNotSupported; }
int cuDeviceGet() { return kNotSupported; }
int cuDeviceGetCount() { return kNotSupported; }
int cuDriverGetVersion() { return kNotSupported; }
int cuGetErrorName() { return kNotSupported; }
int cuLaunchCooperativeKernel() { return kNotSupported; }
int cuLaunchKernel() { return kNotSupported; }
int cuLaunchKernelEx() { return kNotSupported; }
int cuLibraryLoadFromFile() { return kNotSupported; }
int cuLinkAddData() { return kNotSupported; }
int cuLinkComplete() { return kNotSupported; }
int cuLinkCreate() { return kNotSupported; }
int cuLinkDestroy() { return kNotSupported; }
int cuOccupancyMaxPotentialClusterSize() { return kNotSupported; }
int cuStreamGetCtx() { return kNotSupported; }
}
// NOLINTEND(readability-identifier-naming)

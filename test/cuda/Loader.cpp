// All that cuDNN needs of NVIDIA's driver to compile a plan: that the result seems to load.
#pragma GCC visibility push(default)
extern "C" {

// NOLINTBEGIN(readability-identifier-naming)
int cuLibraryLoadData(void **library, const void *code) {
  *library = const_cast<void *>(code);
  return 0;
}

int cuLibraryGetKernel(void **kernel, void *library) {
  *kernel = library;
  return 0;
}

int cuLibraryUnload() { return 0; }

// These must exist. They answer as the toolkit's stub does.
#define NEB_ABSENT(name)                                                                           \
  int name() { return 34; }
NEB_ABSENT(cuGetErrorName)
NEB_ABSENT(cuGetErrorString)
NEB_ABSENT(cuCtxGetCurrent)
NEB_ABSENT(cuCtxGetLimit)
NEB_ABSENT(cuCtxPopCurrent)
NEB_ABSENT(cuCtxPushCurrent)
NEB_ABSENT(cuStreamGetCtx)
NEB_ABSENT(cuDriverGetVersion)
NEB_ABSENT(cuLinkCreate)
NEB_ABSENT(cuLinkAddData)
NEB_ABSENT(cuLinkComplete)
NEB_ABSENT(cuLinkDestroy)
NEB_ABSENT(cuLaunchKernel)
NEB_ABSENT(cuLaunchCooperativeKernel)
NEB_ABSENT(cuLaunchKernelEx)
NEB_ABSENT(cuDeviceGetCount)
NEB_ABSENT(cuDeviceGet)
NEB_ABSENT(cuLibraryLoadFromFile)
NEB_ABSENT(cuKernelSetAttribute)
NEB_ABSENT(cuKernelGetAttribute)
NEB_ABSENT(cuOccupancyMaxPotentialClusterSize)
// NOLINTEND(readability-identifier-naming)
}

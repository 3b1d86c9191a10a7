// Stands in for libamdhip64.so under Triton's AMD driver (triton/backends/amd/driver.c, whose
// HIP_SYMBOL_LIST names these functions). It runs no kernel, and hands each launch to Python.
#define __HIP_PLATFORM_AMD__
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <string.h>

void (*on_launch)(hipFunction_t function, unsigned *sizes, hipStream_t stream, void **arguments);
static long loaded_modules;

hipError_t hipDriverGetVersion(int *version) {
  *version = 70200000;
  return hipSuccess;
}

hipError_t hipGetLastError(void) { return hipSuccess; }

const char *hipGetErrorString(hipError_t error) { return "the stand-in lacks this function"; }

static hipError_t describe_mi300x(hipDeviceProp_t *properties, int device) {
  *properties = (hipDeviceProp_t){.gcnArchName = "gfx942:sramecc+:xnack-", .warpSize = 64,
                                  .sharedMemPerBlock = 65536, .regsPerBlock = 65536,
                                  .multiProcessorCount = 304};
  return hipSuccess;
}

hipError_t hipModuleLoadDataEx(hipModule_t *module, const void *image, unsigned count,
                               hipJitOption *options, void **values) {
  *module = (hipModule_t)++loaded_modules;
  return memcmp(image, "\177ELF", 4) ? hipErrorInvalidImage : hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  *function = (hipFunction_t)module;
  return hipSuccess;
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function) {
  *value = attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return hipSuccess;
}

// Host memory passes for the GPU's.
hipError_t hipPointerGetAttribute(void *answer, hipPointer_attribute attribute, hipDeviceptr_t pointer) {
  *(hipDeviceptr_t *)answer = pointer;
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                                 hipStream_t stream, void **arguments, void **extra) {
  unsigned sizes[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared};
  on_launch(function, sizes, stream, arguments);
  return hipSuccess;
}

static hipError_t unsupported(void) { return hipErrorNotSupported; }

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
  Dl_info self;
  dladdr(&on_launch, &self);
  void *found = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
  *function = strstr(name, "hipGetDeviceProperties") ? describe_mi300x : found ? found : unsupported;
  return hipSuccess;
}

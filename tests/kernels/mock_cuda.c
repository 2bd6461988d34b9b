/* A CUDA driver over host memory, which hands each launch to the test. Modules are numbered as they load. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

void (*on_launch)(size_t module, unsigned programs, void **arguments);
int capability = 86;
size_t modules;

CUresult cuInit(unsigned flags) { return on_launch ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuGetErrorString(CUresult error, const char **text) { return *text = "mock error", 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return 0; }
CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) { return *pointer = (CUdeviceptr)malloc(size), 0; }
CUresult cuMemFree(CUdeviceptr pointer) { return free((void *)pointer), 0; }
CUresult cuMemsetD8(CUdeviceptr to, unsigned char byte, size_t size) { return memset((void *)to, byte, size), 0; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { return memcpy((void *)to, from, size), 0; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return memcpy(to, (void *)from, size), 0; }
CUresult cuModuleUnload(CUmodule module) { return modules--, 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { return *function = (CUfunction)module, 0; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? capability / 10 : capability % 10;
  return 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
  return *module = (CUmodule)++modules, 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                        unsigned threads_z, unsigned shared, CUstream stream, void **arguments, void **extra) {
  return on_launch((size_t)function - 1, x, arguments), 0;
}

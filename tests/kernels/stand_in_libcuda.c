/* As much of the CUDA driver as Triton's launcher calls. It answers as an H100, and reports each launch. */

#include <stdint.h>
#include <string.h>

#include "cuda.h"

typedef void (*Listener)(const uint64_t *configuration, void **parameters);
static Listener listener;
static uintptr_t last_handle;

void listen_to_launches(Listener function) { listener = function; }

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  uint64_t configuration[] = {
      config->gridDimX,       config->gridDimY, config->gridDimZ,           config->blockDimX,
      config->sharedMemBytes, config->numAttrs, (uintptr_t)config->hStream, (uintptr_t)function,
  };
  listener(configuration, parameters);
  return CUDA_SUCCESS;
}

/* A real map is opaque. This one holds the address, then the sizes, so that two can be told apart. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  uint64_t words[16] = {(uintptr_t)address};
  for (cuuint32_t axis = 0; axis < rank; axis++) {
    words[1 + axis] = sizes[axis];
    words[6 + axis] = box[axis];
    words[11 + axis] = axis + 1 < rank ? strides[axis] : 0;
  }
  memcpy(map, words, sizeof words);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)answer = pointer;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *answer, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *answer = 9; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *answer = 227 * 1024; break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *answer = 228 * 1024; break;
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: *answer = 65536; break;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *answer = 32; break;
  default: *answer = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *answer, CUfunction_attribute attribute, CUfunction function) {
  *answer = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

#define ANSWERS(name, value, ...) CUresult name(__VA_ARGS__) { *answer = value; return CUDA_SUCCESS; }
ANSWERS(cuCtxGetCurrent, (CUcontext)1, CUcontext *answer)
ANSWERS(cuCtxGetDevice, 0, CUdevice *answer)
ANSWERS(cuDeviceGet, ordinal, CUdevice *answer, int ordinal)
ANSWERS(cuDriverGetVersion, CUDA_VERSION, int *answer)
ANSWERS(cuModuleLoadData, (CUmodule)++last_handle, CUmodule *answer, const void *image)
ANSWERS(cuModuleGetFunction, (CUfunction)++last_handle, CUfunction *answer, CUmodule module, const char *name)
ANSWERS(cuGetErrorString, "the stand-in for libcuda lacks this function", CUresult error, const char **answer)

#define RETURNS(name, status, ...) CUresult name(__VA_ARGS__) { return status; }
RETURNS(cuFuncSetAttribute, CUDA_SUCCESS, CUfunction function, CUfunction_attribute attribute, int value)
RETURNS(cuFuncSetCacheConfig, CUDA_SUCCESS, CUfunction function, CUfunc_cache config)
RETURNS(cuModuleUnload, CUDA_SUCCESS, CUmodule module)
/* Triton links these, and no launch of ours reaches them. */
RETURNS(cuCtxSetCurrent, CUDA_ERROR_NOT_SUPPORTED, CUcontext context)
RETURNS(cuCtxGetLimit, CUDA_ERROR_NOT_SUPPORTED, size_t *value, CUlimit limit)
RETURNS(cuCtxSetLimit, CUDA_ERROR_NOT_SUPPORTED, CUlimit limit, size_t value)
RETURNS(cuDevicePrimaryCtxRetain, CUDA_ERROR_NOT_SUPPORTED, CUcontext *context, CUdevice device)
RETURNS(cuStreamIsCapturing, CUDA_ERROR_NOT_SUPPORTED, CUstream stream, CUstreamCaptureStatus *status)

// Stands in for libcuda.so.1, under Triton's real launcher. It runs nothing, and reports each launch.
#include <cuda.h>
#include <stdint.h>
#include <string.h>

void (*report)(void *function, unsigned programs, unsigned threads, unsigned shared, void **parameters);
// 0 past the last parameter.
size_t (*parameter_size)(void *function, size_t index);

static uintptr_t handles = 0x1000;
#define SUCCEEDS(name, ...) CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }
#define GIVES(value, name, type, ...) \
    CUresult name(type *out, ##__VA_ARGS__) { *out = (type)(value); return CUDA_SUCCESS; }

SUCCEEDS(cuInit, unsigned flags)
SUCCEEDS(cuCtxSetCurrent, CUcontext context)
SUCCEEDS(cuCtxSetLimit, CUlimit limit, size_t value)
SUCCEEDS(cuFuncSetAttribute, CUfunction function, CUfunction_attribute attribute, int value)
SUCCEEDS(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache config)
SUCCEEDS(cuModuleUnload, CUmodule module)
GIVES(1, cuCtxGetCurrent, CUcontext)
GIVES(0, cuCtxGetDevice, CUdevice)
GIVES(0, cuCtxGetLimit, size_t, CUlimit limit)
GIVES(0, cuDeviceGet, CUdevice, int ordinal)
GIVES(1, cuDeviceGetCount, int)
GIVES(13000, cuDriverGetVersion, int)
GIVES(1, cuDevicePrimaryCtxRetain, CUcontext, CUdevice device)
GIVES(227 * 1024, cuDeviceGetAttribute, int, CUdevice_attribute attribute, CUdevice device)
GIVES(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, cuFuncGetAttribute, int,
      CUfunction_attribute attribute, CUfunction function)
GIVES(++handles, cuModuleLoadData, CUmodule, const void *image)
GIVES(++handles, cuModuleGetFunction, CUfunction, CUmodule module, const char *name)

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "refused by the absent driver";
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

// Host memory passes for the device's.
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr pointer) {
    *(CUdeviceptr *)out = pointer;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out, CUdeviceptr pointer) {
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)out[i] = pointer;
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned *)out[i] = CU_MEMORYTYPE_DEVICE;
    }
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
    *size = parameter_size(function, index);
    return *size ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// It keeps to the documented limits, and every argument shows in the map.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *base,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
    uint64_t words[16] = {(uintptr_t)base, type | rank << 8 | swizzle << 16, fill};
    if ((uintptr_t)map % 64 || (uintptr_t)base % 16 || rank > 4) return CUDA_ERROR_INVALID_VALUE;
    for (unsigned i = 0; i < rank; i++) {
        words[4 + i] = sizes[i], words[8 + i] = i ? strides[i - 1] : 0, words[12 + i] = box[i];
        if (!sizes[i] || sizes[i] > 1ull << 32 || words[8 + i] % 16 || words[8 + i] >> 40 || box[i] > 256)
            return CUDA_ERROR_INVALID_VALUE;
    }
    memcpy(map, words, sizeof words);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    report(function, config->gridDimX, config->blockDimX, config->sharedMemBytes, parameters);
    return CUDA_SUCCESS;
}

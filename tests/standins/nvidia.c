// The functions of NVIDIA's libraries that have to do more than succeed. libraries.py adds the rest.
// "GPU memory" is the host's, and no kernel runs.

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver_types.h"

// Appends a line to the file $STANDIN_LOG.
static int note(const char* event, long number) {
    static int file;
    if (!file) file = open(getenv("STANDIN_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
    dprintf(file, "%s %ld\n", event, number);
    return 0;
}

static int make_handle(const char* name, void** handle) {
    *handle = calloc(1, 64);
    return note(name, 0);
}

static int allocate(void** address, size_t size) {
    *address = (void*)(((size_t)calloc(1, size + 256) + 255) & ~255UL);  // It is never freed.
    return note("allocate", size);
}

int cudaMalloc(void** address, size_t size) { return allocate(address, size); }
int cudaMallocHost(void** address, size_t size) { return allocate(address, size); }
int cudaHostAlloc(void** address, size_t size) { return allocate(address, size); }
int cudaMemcpyAsync(void* to, void* from, size_t size, enum cudaMemcpyKind kind) {
    if (kind == cudaMemcpyDeviceToDevice) return note("move", size);
    if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);  // Stale bytes could read as NaN.
    return note("copy", size);
}
int cudaMemcpy(void* to, void* from, size_t size, int kind) { return cudaMemcpyAsync(to, from, size, kind); }
int cudaMemGetInfo(size_t* free, size_t* total) { *free = *total = 1UL << 36; return 0; }

// $STANDIN_ERROR makes the runtime fail as it does with a driver that is too old.
int cudaSetDevice() { return getenv("STANDIN_ERROR") ? cudaErrorInsufficientDriver : 0; }
int cudaGetDeviceCount(int* count) { *count = 1; return cudaSetDevice(); }
int cudaGetDevice(int* device) { *device = 0; return 0; }
int cudaGetLastError() { return 0; }
const char* cudaGetErrorName() { return "cudaError"; }
const char* cudaGetErrorString() { return getenv("STANDIN_ERROR") ?: "no error"; }
int cudaRuntimeGetVersion(int* version) { *version = 13000; return 0; }
int cudaDriverGetVersion(int* version) { *version = 13000; return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp* gpu) {
    *gpu = (struct cudaDeviceProp){
        .name = "stand-in", .major = 9, .warpSize = 32, .multiProcessorCount = 100,
        .totalGlobalMem = 1UL << 36, .sharedMemPerBlock = 48 << 10,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
    };
    return 0;
}

static int capturing;
int cudaStreamBeginCapture() { capturing = 1; return 0; }
int cudaStreamIsCapturing(void* stream, int* status) { *status = capturing; return 0; }
int cudaStreamEndCapture(void* stream, void** graph) { capturing = 0; return make_handle("capture", graph); }
int cudaLaunchHostFunc(void* stream, void (*function)(void*), void* data) { function(data); return 0; }
void* __cudaRegisterFatBinary() { return calloc(1, 64); }

size_t cudnnGetVersion() { return 92400; }
size_t cudnnGetCudartVersion() { return 13000; }
const char* cudnnGetErrorString() { return "cuDNN error"; }

// cuDNN offers two engines for every convolution, and the better one uses tensor cores.
// All that a descriptor holds is an engine.
enum Engine { TENSOR_CORES, ORDINARY_CORES, ENGINES };
enum Attribute { HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, PLAN_CONFIG = 401, ENGINE_INDEX = 1301, NUMERICAL_NOTES = 1303 };
enum Type { INT64 = 3, LAYOUT = 23 };

int cudnnBackendCreateDescriptor(int kind, long** descriptor) { *descriptor = calloc(1, sizeof(long)); return 0; }

int cudnnBackendSetAttribute(long* engine, int attribute, int type, long count, long** values) {
    if (attribute == PLAN_CONFIG) *engine = *values[0];
    return 0;
}

int cudnnBackendGetAttribute(long* engine, int attribute, int type, long room, long* found, void* values) {
    long count = 1, **descriptors = values;
    if (attribute == HEURISTIC_RESULTS) {
        count = room == 1 ? 1 : ENGINES;
        for (long n = 0; n < room && n < count; ++n) *descriptors[n] = n;
    } else if (attribute == CONFIG_ENGINE) {
        if (room) *descriptors[0] = *engine;
    } else if (attribute == NUMERICAL_NOTES || type == LAYOUT) {
        count = type == LAYOUT || *engine == TENSOR_CORES;
        if (count && values) *(int*)values = 0;  // The note that stands for tensor cores.
    } else if (type == INT64) {
        if (values) *(long*)values = attribute == ENGINE_INDEX ? *engine : 0;
    } else {
        count = 0;
    }
    if (found) *found = count;
    return 0;
}

int cudnnBackendExecute(void* handle, long* engine) {
    return note(*engine == TENSOR_CORES ? "tensor-core-convolution" : "ordinary-convolution", 0);
}

// This GPU has no JPEG engine.
int nvjpegCreateEx() { return 7; }

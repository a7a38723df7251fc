/* A CUDA runtime with no GPU behind it: memory is address space, kernels do
 * nothing, and every value read back is zero. PyTorch's own CUDA dispatch and
 * caching allocator run on top of it unchanged. */
#define _GNU_SOURCE
#include <driver_types.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define ALIGNMENT (2UL << 20)
#define MAX_DEVICES 16
#define MAX_SEGMENTS (1 << 16)

#include <stdio.h>
static size_t capacity;
static __thread int current;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t used[MAX_DEVICES];
static struct { void *mapping, *address; size_t size; int device; } segments[MAX_SEGMENTS];
static int segment_count;

static char machine_name[32];
static int device_count, capability;
__attribute__((constructor)) static void read_machine(void) {
  const char *text = getenv("GPUMEM_DRY_RUN_MACHINE");
  if (text) sscanf(text, "%31s %d %d %*d %*d %*d %*d %zu", machine_name, &device_count, &capability, &capacity);
}
const char *gpumem_machine_name(void) { return machine_name; }
static int major(void) { return capability / 10; }
static int minor(void) { return capability % 10; }

static void (*watcher)(const char *, const char *);
static int seen_read, seen_cudnn;
void gpumem_watch(void (*callback)(const char *, const char *)) { watcher = callback; seen_read = seen_cudnn = 0; }
static void tell_once(int *seen, const char *kind, const char *name) {
  if (watcher && !__atomic_exchange_n(seen, 1, __ATOMIC_RELAXED)) watcher(kind, name);
}
int cusolverDnCreate(void) { if (watcher) watcher("unmodelled", __func__); return 9; }
int cufftCreate(void) { if (watcher) watcher("unmodelled", __func__); return 16; }

/* Devices */
int cudaGetDeviceCount(int *count) { *count = device_count; return 0; }
int cudaGetDevice(int *device) { *device = current; return 0; }
int cudaSetDevice(int device) { current = device; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaDeviceCanAccessPeer(int *can) { *can = 0; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; *most = -5; return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *p) {
  *p = (struct cudaDeviceProp){
      .name = "Dry run", .totalGlobalMem = capacity, .major = major(), .minor = minor(),
      .multiProcessorCount = major() >= 9 ? 132 : 108, .warpSize = 32,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32, .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = major() >= 9 ? 232448 : 166912,
      .sharedMemPerMultiprocessor = major() >= 9 ? 233472 : 167936,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
      .l2CacheSize = 40 << 20, .unifiedAddressing = 1};
  return 0;
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *p) { return cudaGetDeviceProperties(p); }

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
  struct cudaDeviceProp p;
  cudaGetDeviceProperties(&p);
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
    case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
    case cudaDevAttrMaxGridDimX: *value = p.maxGridSize[0]; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = p.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = p.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = p.sharedMemPerMultiprocessor; break;
    case cudaDevAttrWarpSize: *value = p.warpSize; break;
    default: *value = 1024;
  }
  return 0;
}

/* Memory */
int cudaMalloc(void **address, size_t size) {
  int status = cudaErrorMemoryAllocation;
  pthread_mutex_lock(&lock);
  if (used[current] + size <= capacity && segment_count < MAX_SEGMENTS) {
    void *mapping = mmap(0, size + ALIGNMENT, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping != MAP_FAILED) {
      *address = (void *)(((uintptr_t)mapping + ALIGNMENT - 1) & ~(ALIGNMENT - 1));
      segments[segment_count++] = (typeof(*segments)){mapping, *address, size, current};
      used[current] += size;
      status = 0;
    }
  }
  pthread_mutex_unlock(&lock);
  return status;
}

int cudaFree(void *address) {
  pthread_mutex_lock(&lock);
  for (int i = 0; i < segment_count; i++) {
    if (segments[i].address != address) continue;
    munmap(segments[i].mapping, segments[i].size + ALIGNMENT);
    used[segments[i].device] -= segments[i].size;
    segments[i] = segments[--segment_count];
    break;
  }
  pthread_mutex_unlock(&lock);
  return 0;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
  *total = capacity;
  *available = capacity - used[current];
  return 0;
}

int cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDeviceToHost) {
    memset(to, 0, size);
    tell_once(&seen_read, "read", __func__);
  }
  return 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  return cudaMemcpy(to, from, size, kind);
}

int cudaHostAlloc(void **address, size_t size) {
  return posix_memalign(address, 4096, size ? size : 1) ? cudaErrorMemoryAllocation : 0;
}
int cudaFreeHost(void *address) { free(address); return 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *a) { memset(a, 0, sizeof *a); return 0; }

/* Streams, events, kernels and the driver */
#define CREATES(name) int name(void **handle) { *handle = calloc(1, 8); return 0; }
CREATES(cudaStreamCreateWithPriority) CREATES(cudaEventCreateWithFlags) CREATES(cudaEventCreate)
CREATES(cublasCreate_v2) CREATES(cudnnCreate)

#define ANSWERS_ZERO(name) int name(void *handle, int *answer) { *answer = 0; return 0; }
ANSWERS_ZERO(cudaStreamIsCapturing) ANSWERS_ZERO(cudaStreamGetCaptureInfo) ANSWERS_ZERO(cudaStreamGetCaptureInfo_v2)
ANSWERS_ZERO(cublasGetMathMode) ANSWERS_ZERO(cublasGetPointerMode_v2)

int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 0; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }
int cudaFuncGetAttributes(struct cudaFuncAttributes *a) {
  int sm = 10 * major() + minor();
  if (sm == 89) sm = 86; /* the wheels hold no sm_89 code; such a card runs the sm_86 binary */
  *a = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = sm, .binaryVersion = sm};
  return 0;
}

static int not_supported(void) { return cudaErrorNotSupported; }
int cudaGetDriverEntryPointByVersion(const char *name, void **entry, unsigned version, long flags, int *found) {
  *entry = not_supported;
  if (found) *found = 0;
  return 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }
int cuInit(void) { return 0; }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cuDeviceGetName(char *name, int size) { snprintf(name, size, "Dry run"); return 0; }
int cuCtxGetCurrent(void **context) { *context = &current; return 0; }

/* cuBLASLt and cuDNN's v7 interface: one algorithm, and it needs no workspace. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *op, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *count) {
  memset(results, 0, 96);
  *count = 1;
  return 0;
}
#define ONE_ALGORITHM(name)                                                                         \
  int name(void *handle, void *x, void *w, void *conv, void *y, int wanted, int *count, void *results) { \
    memset(results, 0, 48);                                                                         \
    *count = 1;                                                                                     \
    return 0;                                                                                       \
  }
ONE_ALGORITHM(cudnnGetConvolutionForwardAlgorithm_v7)
ONE_ALGORITHM(cudnnGetConvolutionBackwardDataAlgorithm_v7)
ONE_ALGORITHM(cudnnGetConvolutionBackwardFilterAlgorithm_v7)

#define SIX long a, long b, long c, long d, long e, long f
#define FINDS_ONE(name) \
  int name(SIX, long g, long h, int wanted, int *count, void *results) { memset(results, 0, 48); *count = 1; return 0; }
FINDS_ONE(cudnnFindConvolutionForwardAlgorithmEx)
FINDS_ONE(cudnnFindConvolutionBackwardDataAlgorithmEx)
FINDS_ONE(cudnnFindConvolutionBackwardFilterAlgorithmEx)

#define NO_WORKSPACE(name, ...) int name(__VA_ARGS__, size_t *size) { tell_once(&seen_cudnn, "cudnn", __func__); *size = 0; return 0; }
NO_WORKSPACE(cudnnGetConvolutionForwardWorkspaceSize, SIX)
NO_WORKSPACE(cudnnGetConvolutionBackwardDataWorkspaceSize, SIX)
NO_WORKSPACE(cudnnGetConvolutionBackwardFilterWorkspaceSize, SIX)
NO_WORKSPACE(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, long a, long b, long c, long d, long e)
NO_WORKSPACE(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, SIX, long g, long h)
NO_WORKSPACE(cudnnGetBatchNormalizationBackwardExWorkspaceSize, SIX, long g, long h, long i, long j)

#define DOES_NOTHING(name) int name(void) { return 0; }
#include "no_ops.h"

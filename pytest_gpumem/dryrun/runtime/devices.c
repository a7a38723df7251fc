/* The machine: how many GPUs it has, and what they say about themselves. */
#include "runtime.h"

struct machine machine;
__thread int current_device;

/* Parses what _describe() in loader.py wrote. Without it the machine has no GPUs. */
__attribute__((constructor)) static void read_machine(void) {
  const char *text = getenv("GPUMEM_DRY_RUN_MACHINE");
  struct machine m;
  if (!text) return;
  int fields =
      sscanf(text, "%31s %d %d %d %d %d %d %zu %63[^\n]", m.name, &m.count, &m.capability, &m.multiprocessors,
             &m.threads_per_multiprocessor, &m.shared_memory, &m.l2_cache, &m.capacity, m.product);
  if (fields == 9 && m.count <= MAX_DEVICES) machine = m;
}

const char *gpumem_machine_name(void) { return machine.name; }

static int visible[MAX_DEVICES], visible_count;

/* As the real driver does: read the variable at the first call, and stop at its first bad entry. */
static void read_visible_devices(void) {
  const char *entry = getenv("CUDA_VISIBLE_DEVICES");
  while (visible_count < machine.count) {
    unsigned index = visible_count;
    if (entry) {
      if (sscanf(entry, "%u", &index) != 1 && sscanf(entry, " " UUID_FORMAT, &index) != 1) break;
      if (index >= (unsigned)machine.count) break;
      entry += strcspn(entry, ",");
      entry += *entry == ',';
    }
    visible[visible_count++] = index;
  }
}

bool is_device(int ordinal) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_visible_devices);
  return ordinal >= 0 && ordinal < visible_count;
}

size_t bytes_in_use_on_card(int index) {
  for (int ordinal = 0; ordinal < visible_count; ordinal++)
    if (visible[ordinal] == index) return bytes_in_use(ordinal);
  return 0;
}

int cuInit(void) { return is_device(0) ? 0 : cudaErrorNoDevice; }

int cudaGetDeviceCount(int *count) {
  int status = cuInit();
  *count = visible_count;
  return status;
}
ALSO_NAMED(cudaGetDeviceCount, cuDeviceGetCount)

int cudaGetDevice(int *device) {
  *device = current_device;
  return cuInit();
}
ALSO_NAMED(cudaGetDevice, cuCtxGetDevice)
ALSO_NAMED(cudaGetDevice, cuCtxGetDevice_v2)

int cudaSetDevice(int device) {
  if (!is_device(device)) return cudaErrorInvalidDevice;
  current_device = device;
  return 0;
}

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return is_device(ordinal) ? 0 : cudaErrorInvalidDevice;
}

int cudaDriverGetVersion(int *version) {
  *version = TOOLKIT_VERSION;
  return 0;
}
ALSO_NAMED(cudaDriverGetVersion, cuDriverGetVersion)
ALSO_NAMED(cudaDriverGetVersion, cudaRuntimeGetVersion)
ALSO_NAMED(cudaDriverGetVersion, nvmlSystemGetCudaDriverVersion_v2)

/* From sm80 the system keeps 1 KiB of shared memory for each block. */
static int reserved_shared_memory(void) { return machine.capability >= 80 ? 1024 : 0; }

static int blocks_per_multiprocessor(void) {
  return machine.threads_per_multiprocessor == 2048 ? 32 : machine.capability >= 89 ? 24 : 16;
}

int get_properties(struct cudaDeviceProp *p, int device) {
  if (!is_device(device)) return cudaErrorInvalidDevice;
  memset(p, 0, sizeof *p);
  snprintf(p->name, sizeof p->name, "%s (dry run)", machine.product);
  p->uuid.bytes[15] = p->pciBusID = visible[device];
  p->totalGlobalMem = machine.capacity;
  p->totalConstMem = 65536;
  p->major = machine.capability / 10;
  p->minor = machine.capability % 10;
  p->multiProcessorCount = machine.multiprocessors;
  p->warpSize = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = p->memPitch = INT32_MAX;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->maxThreadsPerMultiProcessor = machine.threads_per_multiprocessor;
  p->maxBlocksPerMultiProcessor = blocks_per_multiprocessor();
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerBlockOptin = machine.shared_memory - reserved_shared_memory();
  p->sharedMemPerMultiprocessor = machine.shared_memory;
  p->reservedSharedMemPerBlock = reserved_shared_memory();
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->l2CacheSize = machine.l2_cache;
  p->memoryBusWidth = BUS_BITS;
  p->textureAlignment = 512;
  p->unifiedAddressing = p->canMapHostMemory = p->concurrentKernels = p->cooperativeLaunch = 1;
  p->streamPrioritiesSupported = p->memoryPoolsSupported = p->hostRegisterSupported = 1;
  p->canUseHostPointerForRegisteredMem = 1;
  p->clusterLaunch = machine.capability >= 90;
  return 0;
}

/* The structure differs between CUDA 12 and 13, and so does the name that a program calls. */
static int other_cuda(void) {
  return unmodelled("A program built for another CUDA version than the torch beside pytest-gpumem",
                    cudaErrorNotSupported);
}
int cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
  return TOOLKIT_VERSION >= 13000 ? get_properties(p, device) : other_cuda();
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *p, int device) {
  return TOOLKIT_VERSION < 13000 ? get_properties(p, device) : other_cuda();
}

/* Attributes that only the driver's header names. The two share one numbering. */
enum {
  VIRTUAL_MEMORY = 102,
  FILE_HANDLES = 103,
  RDMA_WITH_VIRTUAL_MEMORY = 110,
  FABRIC = 128,
  MULTICAST = 132
};

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  struct cudaDeviceProp p;
  *value = 0;
  if (get_properties(&p, device)) return cudaErrorInvalidDevice;
#define ANSWER(name, answer) \
  case name: *value = answer; return 0;
  switch (attribute) {
    ANSWER(cudaDevAttrComputeCapabilityMajor, p.major)
    ANSWER(cudaDevAttrComputeCapabilityMinor, p.minor)
    ANSWER(cudaDevAttrMultiProcessorCount, p.multiProcessorCount)
    ANSWER(cudaDevAttrWarpSize, p.warpSize)
    ANSWER(cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock)
    ANSWER(cudaDevAttrMaxBlockDimX, p.maxThreadsDim[0])
    ANSWER(cudaDevAttrMaxBlockDimY, p.maxThreadsDim[1])
    ANSWER(cudaDevAttrMaxBlockDimZ, p.maxThreadsDim[2])
    ANSWER(cudaDevAttrMaxGridDimX, p.maxGridSize[0])
    ANSWER(cudaDevAttrMaxGridDimY, p.maxGridSize[1])
    ANSWER(cudaDevAttrMaxGridDimZ, p.maxGridSize[2])
    ANSWER(cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor)
    ANSWER(cudaDevAttrMaxBlocksPerMultiprocessor, p.maxBlocksPerMultiProcessor)
    ANSWER(cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock)
    ANSWER(cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin)
    ANSWER(cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor)
    ANSWER(cudaDevAttrReservedSharedMemoryPerBlock, p.reservedSharedMemPerBlock)
    ANSWER(cudaDevAttrMaxRegistersPerBlock, p.regsPerBlock)
    ANSWER(cudaDevAttrMaxRegistersPerMultiprocessor, p.regsPerMultiprocessor)
    ANSWER(cudaDevAttrTotalConstantMemory, p.totalConstMem)
    ANSWER(cudaDevAttrL2CacheSize, p.l2CacheSize)
    ANSWER(cudaDevAttrClockRate, CLOCK_KHZ)
    ANSWER(cudaDevAttrMemoryClockRate, CLOCK_KHZ)
    ANSWER(cudaDevAttrGlobalMemoryBusWidth, p.memoryBusWidth)
    ANSWER(cudaDevAttrPciBusId, p.pciBusID)
    ANSWER(cudaDevAttrClusterLaunch, p.clusterLaunch)
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
    case cudaDevAttrHostRegisterSupported:
    case cudaDevAttrConcurrentKernels:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrStreamPrioritiesSupported:
    case cudaDevAttrMemoryPoolsSupported:
    case FILE_HANDLES:
    case VIRTUAL_MEMORY: *value = 1; return 0;
    case cudaDevAttrComputeMode:
    case cudaDevAttrIntegrated:
    case cudaDevAttrManagedMemory:
    case cudaDevAttrConcurrentManagedAccess:
    case cudaDevAttrPageableMemoryAccess:
    case cudaDevAttrPciDeviceId:
    case cudaDevAttrPciDomainId:
    case cudaDevAttrGPUDirectRDMASupported:
    case RDMA_WITH_VIRTUAL_MEMORY:
    case FABRIC:
    case MULTICAST: return 0; /* not supported */
  }
  char call[48];
  snprintf(call, sizeof call, "cudaDeviceGetAttribute(%d)", attribute);
  return unmodelled(call, cudaErrorNotSupported);
}
ALSO_NAMED(cudaDeviceGetAttribute, cuDeviceGetAttribute)

int cuDeviceGetName(char *name, int size, int device) {
  struct cudaDeviceProp p;
  if (get_properties(&p, device)) return cudaErrorInvalidDevice;
  snprintf(name, size, "%s", p.name);
  return 0;
}

int cuDeviceTotalMem(size_t *bytes, int device) {
  *bytes = machine.capacity;
  return is_device(device) ? 0 : cudaErrorInvalidDevice;
}
ALSO_NAMED(cuDeviceTotalMem, cuDeviceTotalMem_v2)

int cudaDeviceGetPCIBusId(char *text, int size, int device) {
  if (!is_device(device)) return cudaErrorInvalidDevice;
  snprintf(text, size, "0000:%02x:00.0", visible[device]);
  return 0;
}

int cudaDeviceCanAccessPeer(int *can) {
  *can = 0;
  return 0;
}

/* Each device has one context, which is always there. */
static char contexts[MAX_DEVICES];

int cuDevicePrimaryCtxRetain(void **context, int device) {
  if (!is_device(device)) return cudaErrorInvalidDevice;
  *context = &contexts[device];
  return 0;
}
int cuCtxGetCurrent(void **context) { return cuDevicePrimaryCtxRetain(context, current_device); }
int cuCtxSetCurrent(char *context) { return context ? cudaSetDevice(context - contexts) : 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = is_device(device);
  return *active ? 0 : cudaErrorInvalidDevice;
}

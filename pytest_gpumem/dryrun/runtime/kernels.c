/* What callers ask about kernels before they launch them, and how they find the driver's functions. */
#include "runtime.h"
#include <dlfcn.h>

enum { REGISTERS = 32, MAX_THREADS = 1024 };

/* torch's wheels hold no sm89 code. Such a card runs the sm86 binary, and CUB sizes its scratch by that. */
static int binary_version(void) { return machine.capability == 89 ? 86 : machine.capability; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  memset(attributes, 0, sizeof *attributes);
  attributes->maxThreadsPerBlock = MAX_THREADS;
  attributes->numRegs = REGISTERS;
  attributes->ptxVersion = attributes->binaryVersion = binary_version();
  return 0;
}

int cuFuncGetAttribute(int *value, int attribute) {
  enum { THREADS_PER_BLOCK = 0, NUM_REGS = 4, PTX_VERSION = 5, BINARY_VERSION = 6 };
  switch (attribute) {
    case THREADS_PER_BLOCK: *value = MAX_THREADS; break;
    case NUM_REGS: *value = REGISTERS; break;
    case PTX_VERSION:
    case BINARY_VERSION: *value = binary_version(); break;
    default: *value = 0; /* the rest are sizes of static memory, and options that are off */
  }
  return 0;
}

/* As if registers were never the limit: how many a kernel uses is not known. */
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, void *kernel, int threads,
                                                  size_t shared_memory) {
  *blocks = machine.threads_per_multiprocessor / (threads < 64 ? 64 : threads);
  if (shared_memory && machine.shared_memory / shared_memory < (size_t)*blocks)
    *blocks = machine.shared_memory / shared_memory;
  return 0;
}
ALSO_NAMED(cudaOccupancyMaxActiveBlocksPerMultiprocessor,
           cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
ALSO_NAMED(cudaOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveBlocksPerMultiprocessor)

/* nvcc's code for kernel<<<...>>> passes the result straight to a launch, which ignores it. */
int __cudaPopCallConfiguration(unsigned grid[3], unsigned block[3], size_t *shared_memory, void **stream) {
  for (int axis = 0; axis < 3; axis++) grid[axis] = block[axis] = 1;
  *shared_memory = 0;
  *stream = NULL;
  return 0;
}

void *__cudaRegisterFatBinary(void *binary) { return binary; }

char __cudaInitModule(void) { return true; }

int cuTensorMapEncodeTiled(void *map) {
  memset(map, 0, 128);
  return 0;
}
ALSO_NAMED(cuTensorMapEncodeTiled, cuTensorMapEncodeIm2col)

int cuptiActivityPopExternalCorrelationId(int kind, uint64_t *id) {
  if (id) *id = 0;
  return 0;
}

int cuLogsRegisterCallback(void *callback, void *data, void **handle) {
  return handle ? create_token(handle) : 0;
}

/* Every function in cuda.h is in this library, if only to say that it is not modelled. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *result) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = dlsym(driver, strcmp(name, "cuGetProcAddress") || version < 12000 ? name : __func__);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return 0;
}
ALSO_NAMED(cuGetProcAddress_v2, cudaGetDriverEntryPointByVersion)

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
  cuGetProcAddress_v2(name, function, version, flags, NULL);
  return *function ? 0 : cudaErrorSymbolNotFound;
}

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *result) {
  return cuGetProcAddress_v2(name, function, TOOLKIT_VERSION, flags, result);
}

/* The first thing that a library with its own copy of the CUDA runtime asks for. Its answer is undocumented.
 * NVIDIA's compilers ask too, and do without. */
int cuGetExportTable(void **table) {
  *table = NULL;
  const char *caller = library_of(__builtin_return_address(0));
  if (strstr(caller, "libnvrtc") || strstr(caller, "libnvJitLink")) return cudaErrorNotSupported;
  char call[128];
  snprintf(call, sizeof call, "%s from %s", __func__, caller);
  return unmodelled(call, cudaErrorNotSupported);
}

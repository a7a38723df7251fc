/* The part of NVML that torch asks for. A device's handle is its index plus one. */
#include "runtime.h"

enum { NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3 };

int nvmlInit(void) { return 0; }
ALSO_NAMED(nvmlInit, nvmlInit_v2)
ALSO_NAMED(nvmlInit, nvmlInitWithFlags)
ALSO_NAMED(nvmlInit, nvmlShutdown)

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = machine.count;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
  *device = index + 1;
  return index < (unsigned)machine.count ? 0 : NVML_INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, uintptr_t *device) {
  unsigned bus;
  return sscanf(id, "%*x:%x", &bus) == 1 ? nvmlDeviceGetHandleByIndex_v2(bus, device) : NVML_INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(uintptr_t device, char *uuid, unsigned size) {
  snprintf(uuid, size, UUID_FORMAT, (unsigned)device - 1);
  return 0;
}

int nvmlDeviceGetName(uintptr_t device, char *name, unsigned size) {
  snprintf(name, size, "%s (dry run)", machine.product);
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t device, int *major, int *minor) {
  *major = machine.capability / 10;
  *minor = machine.capability % 10;
  return 0;
}

struct memory {
  uint64_t total, free, used;
};

int nvmlDeviceGetMemoryInfo(uintptr_t device, struct memory *memory) {
  if (device - 1 >= (unsigned)machine.count) return NVML_INVALID_ARGUMENT;
  memory->total = machine.capacity;
  memory->used = bytes_in_use_on_card(device - 1);
  memory->free = memory->total - memory->used;
  return 0;
}

/* torch lists them in its out-of-memory error. */
int nvmlDeviceGetComputeRunningProcesses(uintptr_t device, unsigned *count) {
  *count = 0;
  return 0;
}
ALSO_NAMED(nvmlDeviceGetComputeRunningProcesses, nvmlDeviceGetComputeRunningProcesses_v2)
ALSO_NAMED(nvmlDeviceGetComputeRunningProcesses, nvmlDeviceGetComputeRunningProcesses_v3)

struct fabric {
  unsigned version;
  char cluster[16];
  int status;
  unsigned clique;
  char state;
};

int nvmlDeviceGetGpuFabricInfoV(uintptr_t device, struct fabric *fabric) {
  *fabric = (struct fabric){.version = fabric->version}; /* state 0: part of no fabric */
  return 0;
}

/* torch insists that these exist. */
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return unmodelled(__func__, NVML_NOT_SUPPORTED); }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return unmodelled(__func__, NVML_NOT_SUPPORTED); }

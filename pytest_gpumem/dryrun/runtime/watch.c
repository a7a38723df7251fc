/* Tell the watcher what makes a figure doubtful, and give errors that name what is not modelled. */
#include "runtime.h"
#include <dlfcn.h>

typedef void watcher_t(const char *kind, const char *call);

static watcher_t *_Atomic watcher;
static _Atomic bool seen_read, seen_cudnn;
static __thread char refusal[256];
__thread bool expecting_refusal;

void gpumem_watch(watcher_t *callback) {
  watcher = NULL;
  seen_read = seen_cudnn = false;
  watcher = callback;
}

/* The watcher takes Python's lock, and may free tensors: never report while holding a lock of ours. */
static void report_first(_Atomic bool *seen, const char *kind, const char *call) {
  watcher_t *callback = watcher;
  if (callback && !__atomic_exchange_n((bool *)seen, true, __ATOMIC_SEQ_CST)) callback(kind, call);
}
void report_read(const char *call) { report_first(&seen_read, "read", call); }
void report_cudnn(const char *call) { report_first(&seen_cudnn, "cudnn", call); }

int unmodelled(const char *call, int status) {
  if (expecting_refusal) return status;
  watcher_t *callback = watcher;
  if (callback) callback("unmodelled", call);
  const char *other_way = strncmp(call, "nccl", 4) ? "" : ", or use torch's fake process group";
  snprintf(refusal, sizeof refusal, "%s is not modelled in a dry run: run this on a GPU%s", call, other_way);
  return status;
}

bool is_in_library(void *code, const char *name) {
  Dl_info origin;
  return dladdr(code, &origin) && strstr(origin.dli_fname, name);
}

/* torch words the errors of the maths libraries itself, and for cuFFT leaves out the call, while the MAGMA
 * inside it ignores them. So when torch is the caller, throw its own exception. */
int unmodelled_raises(const char *call, int status, void *caller) {
  typedef void fail_t(const char *function, const char *file, uint32_t line, const char *message);
  unmodelled(call, status);
  if (expecting_refusal || !is_in_library(caller, "libtorch_cuda")) return status;
  void *c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
  fail_t *torch_check_fail = c10 ? dlsym(c10, "_ZN3c106detail14torchCheckFailEPKcS2_jS2_") : NULL;
  if (torch_check_fail) torch_check_fail(call, __FILE__, __LINE__, refusal);
  return status;
}

static const char *last_refusal(void) { return *refusal ? refusal : "a call is not modelled in a dry run"; }

const char *cudaGetErrorString(int status) {
  switch (status) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorIllegalState: return "the operation cannot be performed in the present state";
    case cudaErrorHostMemoryAlreadyRegistered: return "part or all of the requested memory range is already mapped";
    case cudaErrorHostMemoryNotRegistered: return "pointer does not correspond to a registered memory region";
    case cudaErrorNotSupported: return last_refusal();
    default: return "unknown error";
  }
}

/* The driver numbers its errors as the runtime does. */
int cuGetErrorString(int status, const char **text) {
  *text = cudaGetErrorString(status);
  return 0;
}
int cuGetErrorName(int status, const char **text) { return cuGetErrorString(status, text); }

const char *cudnnGetErrorString(int status) { return status ? last_refusal() : "CUDNN_STATUS_SUCCESS"; }
const char *ncclGetErrorString(int status) { return status ? last_refusal() : "no error"; }
const char *nvmlErrorString(int status) { return status == 3 ? last_refusal() : "Invalid Argument"; }
const char *ncclGetLastError(void) { return refusal; }

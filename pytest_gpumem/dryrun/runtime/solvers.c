/* cuFFT, and cuBLAS's batched solvers. stubs.py writes cuSOLVER's many functions from its header. */
#include "runtime.h"

int cufftCreate(int *plan) {
  *plan = 1;
  return 0;
}

/* A real plan's workspace depends on the card. */
int cufftXtMakePlanMany(SKIP_10, long k, long l, size_t *workspace) {
  *workspace = 0;
  return 0;
}

int cufftXtExec(void) {
  gpumem_report_once("cuFFT", __func__);
  return computed();
}

/* These tell the host whether their arguments were valid. */
#define CHECKS(name, ...)             \
  int name(__VA_ARGS__, int *error) { \
    *error = 0;                       \
    return computed();                \
  }
#define BATCHED(type)                                \
  CHECKS(cublas##type##getrsBatched, SKIP_8, long i) \
  CHECKS(cublas##type##geqrfBatched, SKIP_6)         \
  CHECKS(cublas##type##gelsBatched, SKIP_8, long i)
BATCHED(S)
BATCHED(D)
BATCHED(C)
BATCHED(Z)

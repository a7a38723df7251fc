/* cuBLAS. torch allocates its workspaces itself, so nothing is lost by computing nothing. */
#include "runtime.h"

enum { ALLOCATION_FAILED = 3, NOT_SUPPORTED = 15 };

struct handle {
  int math_mode, pointer_mode;
  void *stream;
};

int cublasCreate_v2(struct handle **handle) {
  return (*handle = calloc(1, sizeof **handle)) ? 0 : ALLOCATION_FAILED;
}
ALSO_NAMED(cublasCreate_v2, cublasLtCreate)

int cublasDestroy_v2(struct handle *handle) {
  free(handle);
  return 0;
}
ALSO_NAMED(cublasDestroy_v2, cublasLtDestroy)

#define SETTING(type, field, set, get)          \
  int set(struct handle *handle, type value) {  \
    handle->field = value;                      \
    return 0;                                   \
  }                                             \
  int get(struct handle *handle, type *value) { \
    *value = handle->field;                     \
    return 0;                                   \
  }
SETTING(int, math_mode, cublasSetMathMode, cublasGetMathMode)
SETTING(int, pointer_mode, cublasSetPointerMode_v2, cublasGetPointerMode_v2)
SETTING(void *, stream, cublasSetStream_v2, cublasGetStream_v2)

/* A dot product may be asked for in host memory, which makes it a read. */
static int scalar_result(void *result, size_t size) {
  if (device_of(result) < 0) {
    read_uncomputed(size);
    memset(result, 0, size);
  }
  return computed();
}

#define DOT(name, size)                                                                   \
  int name(void *handle, int n, void *x, int x_step, void *y, int y_step, void *result) { \
    return scalar_result(result, size);                                                   \
  }
DOT(cublasSdot_v2, 4)
DOT(cublasDdot_v2, 8)
DOT(cublasCdotu_v2, 8)
DOT(cublasCdotc_v2, 8)
DOT(cublasZdotu_v2, 16)
DOT(cublasZdotc_v2, 16)

int cublasDotEx(void *handle, int n, void *x, int x_type, int x_step, void *y, int y_type, int y_step,
                void *result) {
  return device_of(result) < 0 ? unmodelled("cublasDotEx into host memory", NOT_SUPPORTED) : computed();
}

/* One algorithm, which needs no more than the workspace that torch gave. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *count) {
  enum { RESULT_SIZE = 96 }; /* cublasLtMatmulHeuristicResult_t */
  memset(results, 0, (size_t)wanted * RESULT_SIZE);
  *count = wanted > 0;
  return 0;
}

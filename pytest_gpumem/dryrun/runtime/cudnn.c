/* cuDNN's classic interface. Descriptors are the real library's. The size of a workspace depends on the
 * algorithm that a real card would choose, so each is given as 0, and reported. */
#include "runtime.h"
#include <dlfcn.h>

enum { NOT_SUPPORTED = 3000, ALLOCATION_FAILED = 4003 };

/* The real library looks into the handle while it lays out an RNN's weights, so it is blank and roomy. */
struct handle {
  char blank[1 << 16];
  void *stream;
};

int cudnnCreate(struct handle **handle) {
  return (*handle = calloc(1, sizeof **handle)) ? 0 : ALLOCATION_FAILED;
}

int cudnnDestroy(struct handle *handle) {
  free(handle);
  return 0;
}

int cudnnSetStream(struct handle *handle, void *stream) {
  handle->stream = stream;
  return 0;
}

int cudnnGetStream(struct handle *handle, void **stream) {
  *stream = handle->stream;
  return 0;
}

#define NO_WORKSPACE(name, skipped)     \
  int name(skipped, size_t *size) {     \
    gpumem_report_once("cuDNN", #name); \
    *size = 0;                          \
    return 0;                           \
  }
NO_WORKSPACE(cudnnGetConvolutionForwardWorkspaceSize, SKIP_6)
NO_WORKSPACE(cudnnGetConvolutionBackwardDataWorkspaceSize, SKIP_6)
NO_WORKSPACE(cudnnGetConvolutionBackwardFilterWorkspaceSize, SKIP_6)
NO_WORKSPACE(cudnnGetCTCLossWorkspaceSize, SKIP_8)
NO_WORKSPACE(cudnnGetCTCLossWorkspaceSize_v8, SKIP_5)

/* Only the persistent kernels take a workspace. torch asks for them when it trains in channels-last. */
#define BATCH_NORM(name, ...)                                                          \
  int name(void *handle, int mode, __VA_ARGS__, size_t *size) {                        \
    enum { PERSISTENT = 2 };                                                           \
    if (mode == PERSISTENT || !cudnn_knows_card()) gpumem_report_once("cuDNN", #name); \
    *size = 0;                                                                         \
    return 0;                                                                          \
  }
BATCH_NORM(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, int operations, void *activation,
           void *input)
BATCH_NORM(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, SKIP_6)
BATCH_NORM(cudnnGetBatchNormalizationBackwardExWorkspaceSize, SKIP_8)

#define ONE_ALGORITHM(name, skipped)                               \
  int name(skipped, int wanted, int *count, void *results) {       \
    enum { RESULT_SIZE = 48 }; /* cudnnConvolutionFwdAlgoPerf_t */ \
    memset(results, 0, (size_t)wanted * RESULT_SIZE);              \
    *count = wanted > 0;                                           \
    return 0;                                                      \
  }
ONE_ALGORITHM(cudnnGetConvolutionForwardAlgorithm_v7, SKIP_5)
ONE_ALGORITHM(cudnnGetConvolutionBackwardDataAlgorithm_v7, SKIP_5)
ONE_ALGORITHM(cudnnGetConvolutionBackwardFilterAlgorithm_v7, SKIP_5)
ONE_ALGORITHM(cudnnFindConvolutionForwardAlgorithmEx, SKIP_8)
ONE_ALGORITHM(cudnnFindConvolutionBackwardDataAlgorithmEx, SKIP_8)
ONE_ALGORITHM(cudnnFindConvolutionBackwardFilterAlgorithmEx, SKIP_8)

/* A generator for every second thread that the card can hold, in whole blocks. That is what cuDNN 9.1
 * and 9.24 answer when their handle holds those two counts. */
int cudnnDropoutGetStatesSize(void *handle, size_t *size) {
  enum { GENERATOR_SIZE = 48, BLOCK = 256 };
  size_t generators = (size_t)machine.multiprocessors * machine.threads_per_multiprocessor / 2;
  *size = (generators + BLOCK - 1) / BLOCK * BLOCK * GENERATOR_SIZE;
  return 0;
}

/* A kernel seeds the dropout's state, if there is any dropout. */
int cudnnSetDropoutDescriptor(void *descriptor, void *handle, float dropout) {
  return dropout ? computed() : 0;
}

void *in_real_cudnn(const char *name) {
  void *cudnn = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD);
  return cudnn ? dlsym(cudnn, name) : NULL;
}

/* torch picks a persistent algorithm for some small RNNs. Only the standard one can be sized with no GPU. */
int cudnnSetRNNDescriptor_v8(void *rnn, int algorithm, int cell, int bias, int direction, int input_mode,
                             int type, int precision, int math, int inputs, int hidden, int projected,
                             int layers, void *dropout, unsigned flags) {
  enum { STANDARD = 0 };
  __typeof__(cudnnSetRNNDescriptor_v8) *real = in_real_cudnn(__func__);
  if (!real) return unmodelled(__func__, NOT_SUPPORTED);
  return real(rnn, STANDARD, cell, bias, direction, input_mode, type, precision, math, inputs, hidden,
              projected, layers, dropout, flags);
}

/* The reserve space holds an RNN's activations for the backward pass, and is most of its memory. The real
 * library works out both sizes from the shapes, and only then fails for want of a GPU. What it would have
 * added to the workspace after that is not known. */
int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int mode, void *input, size_t *workspace,
                              size_t *reserve) {
  __typeof__(cudnnGetRNNTempSpaceSizes) *real = in_real_cudnn(__func__);
  size_t scratch = 0, reserved = SIZE_MAX;
  expecting_refusal = true;
  if (real) real(handle, rnn, mode, input, &scratch, &reserved);
  expecting_refusal = false;
  if (reserve && reserved == SIZE_MAX) return unmodelled(__func__, NOT_SUPPORTED);
  gpumem_report_once("cuDNN", __func__);
  if (!cudnn_knows_card()) scratch = 0;
  if (scratch) gpumem_report_once("workspace", __func__);
  if (workspace) *workspace = scratch;
  if (reserve) *reserve = reserved;
  return 0;
}

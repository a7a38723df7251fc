/* Streams, events and graph capture. All work is complete as soon as it is queued. */
#include "runtime.h"

/* Never freed: any stream or event may still point to one. It also stands for the graph that it becomes. */
struct capture {
  unsigned long long id;
  bool open;
};

struct stream {
  int priority;
  struct capture *capture;
};
struct event {
  struct capture *capture;
};

int create_token(void **handle) {
  static uintptr_t tokens;
  *handle = (void *)__atomic_add_fetch(&tokens, 256, __ATOMIC_RELAXED);
  return 0;
}

/* The default streams are the small numbers, and can't be captured. */
static bool is_created(const struct stream *stream) {
  return (uintptr_t)stream > (uintptr_t)cudaStreamPerThread;
}

static struct capture *capture_of(const struct stream *stream) {
  return is_created(stream) && stream->capture && stream->capture->open ? stream->capture : NULL;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return 0;
}

int cudaStreamCreateWithPriority(struct stream **stream, unsigned flags, int priority) {
  if (!(*stream = calloc(1, sizeof **stream))) return cudaErrorMemoryAllocation;
  (*stream)->priority = priority;
  return 0;
}
int cudaStreamCreate(struct stream **stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
ALSO_NAMED(cudaStreamCreate, cudaStreamCreateWithFlags)

int cudaStreamDestroy(struct stream *stream) {
  if (is_created(stream)) free(stream);
  return 0;
}

int cudaStreamGetPriority(struct stream *stream, int *priority) {
  *priority = is_created(stream) ? stream->priority : 0;
  return 0;
}

int cudaLaunchHostFunc(struct stream *stream, void (*function)(void *), void *data) {
  if (capture_of(stream)) return unmodelled("cudaLaunchHostFunc in a graph", cudaErrorNotSupported);
  function(data);
  return 0;
}

int cudaStreamAddCallback(struct stream *stream, void (*function)(void *, int, void *), void *data) {
  function(stream, cudaSuccess, data);
  return 0;
}

/* Events */

int cudaEventCreate(struct event **event) {
  return (*event = calloc(1, sizeof **event)) ? 0 : cudaErrorMemoryAllocation;
}
ALSO_NAMED(cudaEventCreate, cudaEventCreateWithFlags)

int cudaEventDestroy(struct event *event) {
  free(event);
  return 0;
}

int cudaEventRecord(struct event *event, struct stream *stream) {
  if (!event) return cudaErrorInvalidValue;
  event->capture = capture_of(stream);
  return 0;
}
ALSO_NAMED(cudaEventRecord, cudaEventRecordWithFlags)

/* Waiting for captured work brings a stream into the capture. */
int cudaStreamWaitEvent(struct stream *stream, struct event *event) {
  if (!event) return cudaErrorInvalidValue;
  if (is_created(stream) && event->capture && event->capture->open) stream->capture = event->capture;
  return 0;
}

/* Not zero, because autotuners divide by it, and long enough that they make few rounds. */
int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 10;
  return 0;
}
ALSO_NAMED(cudaEventElapsedTime, cudaEventElapsedTime_v2)

/* Capture. torch's allocator asks which capture a stream is in, to choose a graph's private pool. */

static _Atomic unsigned long long captures, open_captures;

unsigned long long gpumem_open_capture(void) { return open_captures ? captures : 0; }

int cudaStreamBeginCapture(struct stream *stream) {
  if (!is_created(stream) || capture_of(stream)) return cudaErrorIllegalState;
  struct capture *capture = malloc(sizeof *capture);
  if (!capture) return cudaErrorMemoryAllocation;
  *capture = (struct capture){++captures, true};
  open_captures++;
  stream->capture = capture;
  return 0;
}

int cudaStreamEndCapture(struct stream *stream, struct capture **graph) {
  if (!(*graph = capture_of(stream))) return cudaErrorIllegalState;
  (*graph)->open = false;
  open_captures--;
  return 0;
}

int cudaGraphInstantiate(struct capture **runnable, struct capture *graph) {
  *runnable = graph;
  return 0;
}
ALSO_NAMED(cudaGraphInstantiate, cudaGraphInstantiateWithFlags)

int cudaGraphLaunch(struct capture *graph) {
  if (!values || !graph) return computed();
  values->replay(graph->id);
  return 0;
}

int cudaStreamIsCapturing(struct stream *stream, int *status) {
  *status = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return 0;
}

int cudaStreamGetCaptureInfo_v3(struct stream *stream, int *status, unsigned long long *id,
                                struct capture **graph, void **dependencies, void **edges,
                                size_t *dependency_count) {
  struct capture *capture = capture_of(stream);
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = NULL;
  if (edges) *edges = NULL;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

int cudaStreamGetCaptureInfo_v2(struct stream *stream, int *status, unsigned long long *id,
                                struct capture **graph, void **dependencies, size_t *dependency_count) {
  return cudaStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, NULL, dependency_count);
}

#if TOOLKIT_VERSION >= 13000
ALSO_NAMED(cudaStreamGetCaptureInfo_v3, cudaStreamGetCaptureInfo)
#endif

/* Every graph has one node: torch warns about an empty one. */
int cudaGraphGetNodes(struct capture *graph, void **nodes, size_t *count) {
  if (nodes && *count) *nodes = graph;
  *count = 1;
  return 0;
}

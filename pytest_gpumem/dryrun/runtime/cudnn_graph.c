/* cuDNN's graph interface, which torch uses for convolutions and attention.
 *
 * From 9.8 the real library can choose engines for a card that it is only told about. So each descriptor has
 * a real one behind it, and torch picks among the real engines and allocates their workspaces. A plan is
 * seldom built: that compiles kernels, for seconds, and an engine's configuration already has the size.
 *
 * A descriptor that the real library refuses is blank, and so is whatever is made from it. It gives back what
 * it was told, and has one engine, with no quirks and no workspace. Running that is reported. */
#include "runtime.h"

/* From cudnn_graph.h, which needs headers that the wheels leave out. */
enum { BAD_PARAMETER = 2000, NOT_SUPPORTED = 3000, ALLOCATION_FAILED = 4003 };
enum {
  CONVOLUTION = 1,
  ENGINE = 2,
  CONFIG = 3,
  HEURISTIC = 4,
  PLAN = 5,
  KNOB = 7,
  VARIANT_PACK = 16,
  CARD = 38
};
enum { FALLBACK_MODE = 2 };
enum {
  BOOLEAN = 2,
  CHAR = 24,
  HANDLE = 0,
  INT64 = 3,
  DOUBLE = 5,
  POINTER = 6,
  DESCRIPTOR = 15,
  FRACTION = 26
};
enum {
  HEURISTIC_MODE = 200,
  HEURISTIC_RESULTS = 202,
  HEURISTIC_CARD = 204,
  CONFIG_ENGINE = 300,
  CONFIG_KNOBS = 302,
  CONFIG_WORKSPACE = 303,
  CONFIG_SHARED_MEMORY = 304,
  PLAN_CONFIG = 401,
  PLAN_WORKSPACE = 402,
  PLAN_CARD = 407,
  GRAPH_ENGINE_COUNT = 802,
  ENGINE_INDEX = 1301,
  ENGINE_KNOBS = 1302,
  ENGINE_NUMERICAL_NOTES = 1303,
  ENGINE_BEHAVIOUR_NOTES = 1305,
  ENGINE_CARD = 1307,
  CARD_JSON = 2702,
};

struct attribute {
  struct attribute *next;
  int name;
  int64_t count;
  char values[];
};
struct descriptor {
  int kind;
  void *real; /* NULL if it is blank. */
  struct attribute *attributes;
  bool is_final;
  bool convolves;   /* it is a convolution, or is made from one */
  bool is_fallback; /* of a heuristic */
  bool is_exact;    /* of a plan, as is the next */
  int64_t workspace;
};

static struct {
  int (*create)(int kind, void *descriptor);
  int (*destroy)(void *descriptor);
  int (*set)(void *descriptor, int name, int type, int64_t count, const void *values);
  int (*get)(void *descriptor, int name, int type, int64_t room, int64_t *count, void *values);
  int (*finalize)(void *descriptor);
} cudnn;
static void *card;

/* The real library looks for a GPU, and does without. Its parts also call this interface, with descriptors
 * of their own, and the loader sends those calls here. */
static __thread bool in_cudnn;
#define ASK(call, ...)                    \
  ({                                      \
    in_cudnn = expecting_refusal = true;  \
    int status = cudnn.call(__VA_ARGS__); \
    in_cudnn = expecting_refusal = false; \
    status;                               \
  })

/* In the form that cuDNN writes for a real card. */
static void describe_card(struct cudaDeviceProp *p, char *json, size_t size) {
  snprintf(json, size,
           "{\"deviceVer\":%d,\"multiProcessorCount\":%d,\"warpSize\":%d,\"maxSharedMemoryPerBlock\":%zu,"
           "\"maxSharedMemoryPerBlockOptin\":%zu,\"reservedSharedMemoryPerBlock\":%zu,"
           "\"maxRegistersPerSM\":%d,\"maxCtasPerSM\":%d,\"maxThreadsPerBlock\":%d,\"maxThreadsPerSM\":%d,"
           "\"regsPerBlock\":%d,\"totalGlobalMem\":%zu,\"smClockRateKHz\":%d,\"memClockRateKHz\":%d,"
           "\"l2CacheSize\":%d,\"maxBlockSize\":[%d,%d,%d],\"maxGridSize\":[%d,%d,%d],"
           "\"supportCoopLaunch\":1,\"pciDeviceId\":0,\"isTccDriver\":0,\"cudaDeviceId\":0,"
           "\"driverVer\":%d,\"deviceName\":\"%s\"}",
           machine.capability * 10, p->multiProcessorCount, p->warpSize, p->sharedMemPerBlock,
           p->sharedMemPerBlockOptin, p->reservedSharedMemPerBlock, p->regsPerMultiprocessor,
           p->maxBlocksPerMultiProcessor, p->maxThreadsPerBlock, p->maxThreadsPerMultiProcessor,
           p->regsPerBlock, p->totalGlobalMem, CLOCK_KHZ, CLOCK_KHZ, p->l2CacheSize, p->maxThreadsDim[0],
           p->maxThreadsDim[1], p->maxThreadsDim[2], p->maxGridSize[0], p->maxGridSize[1], p->maxGridSize[2],
           TOOLKIT_VERSION, machine.product);
}

static void make_card(void) {
  struct cudaDeviceProp properties;
  size_t (*version)(void) = in_real_cudnn("cudnnGetVersion");
  if (!version || version() < 90800 || get_properties(&properties, 0) || !lend_cublas_to_cudnn()) return;
  cudnn.create = in_real_cudnn("cudnnBackendCreateDescriptor");
  cudnn.destroy = in_real_cudnn("cudnnBackendDestroyDescriptor");
  cudnn.set = in_real_cudnn("cudnnBackendSetAttribute");
  cudnn.get = in_real_cudnn("cudnnBackendGetAttribute");
  cudnn.finalize = in_real_cudnn("cudnnBackendFinalize");
  char json[1024];
  describe_card(&properties, json, sizeof json);
  void *made;
  if (ASK(create, CARD, &made)) return;
  if (ASK(set, made, CARD_JSON, CHAR, strlen(json), json) || ASK(finalize, made))
    ASK(destroy, made);
  else
    card = made;
}

bool cudnn_knows_card(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_card);
  return card;
}

static void make_blank(struct descriptor *descriptor) {
  if (descriptor->real) ASK(destroy, descriptor->real);
  descriptor->real = NULL;
}

static size_t size_of(int type) {
  switch (type) {
    case BOOLEAN:
    case CHAR: return 1;
    case HANDLE:
    case INT64:
    case DOUBLE:
    case POINTER:
    case DESCRIPTOR: return 8;
    case FRACTION: return 16;
    default: return 4; /* float, int32 and the enumerations */
  }
}

int cudnnBackendCreateDescriptor(int kind, struct descriptor **made) {
  if (in_cudnn) return cudnn.create(kind, made);
  struct descriptor *descriptor = *made = calloc(1, sizeof *descriptor);
  if (!descriptor) return ALLOCATION_FAILED;
  descriptor->kind = kind;
  descriptor->convolves = kind == CONVOLUTION;
  if (kind == VARIANT_PACK || !cudnn_knows_card() || ASK(create, kind, &descriptor->real))
    descriptor->real = NULL;
  return 0;
}

int cudnnBackendDestroyDescriptor(struct descriptor *descriptor) {
  if (in_cudnn) return cudnn.destroy(descriptor);
  if (!descriptor) return 0;
  make_blank(descriptor);
  for (struct attribute *attribute = descriptor->attributes, *next; attribute; attribute = next) {
    next = attribute->next;
    free(attribute);
  }
  free(descriptor);
  return 0;
}

/* Fills `reals`, and says whether every descriptor has one. */
static bool find_reals(struct descriptor *const *descriptors, int64_t count, void **reals) {
  for (int64_t index = 0; index < count; index++)
    if (!descriptors[index] || !(reals[index] = descriptors[index]->real)) return false;
  return true;
}

/* On a card, cuBLASLt may take some of the workspace that an engine offers it. Ours never does. No attribute
 * tells of the offer, so finalize a copy of the configuration, and listen. */
static bool offers_cublas_a_workspace(void *config) {
  enum { MOST_KNOBS = 64 };
  void *copy = NULL, *engine = NULL, *knobs[MOST_KNOBS] = {NULL};
  int64_t count;
  ASK(create, CONFIG, &copy);
  ASK(create, ENGINE, &engine);
  for (int index = 0; index < MOST_KNOBS; index++) ASK(create, KNOB, &knobs[index]);
  cublas_was_offered_a_workspace = false;
  bool failed = ASK(get, config, CONFIG_ENGINE, DESCRIPTOR, 1, &count, &engine) ||
                ASK(get, config, CONFIG_KNOBS, DESCRIPTOR, MOST_KNOBS, &count, knobs) ||
                ASK(set, copy, CONFIG_ENGINE, DESCRIPTOR, 1, &engine) ||
                (count && ASK(set, copy, CONFIG_KNOBS, DESCRIPTOR, count, knobs)) || ASK(finalize, copy);
  ASK(destroy, copy);
  ASK(destroy, engine);
  for (int index = 0; index < MOST_KNOBS; index++) ASK(destroy, knobs[index]);
  return failed || cublas_was_offered_a_workspace;
}

static void size_plan(struct descriptor *plan, void *config) {
  int64_t size;
  if (ASK(get, config, CONFIG_WORKSPACE, INT64, 1, NULL, &size)) return;
  plan->workspace = size;
  plan->is_exact = !offers_cublas_a_workspace(config);
}

static void link_to(struct descriptor *descriptor, int name, int64_t count, struct descriptor *const *parts) {
  void *reals[count + 1];
  bool all_real = find_reals(parts, count, reals);
  for (int64_t index = 0; index < count; index++)
    descriptor->convolves |= parts[index] && parts[index]->convolves;
  if (name == PLAN_CONFIG && count == 1 && all_real) size_plan(descriptor, reals[0]);
  if (descriptor->real && (!all_real || ASK(set, descriptor->real, name, DESCRIPTOR, count, reals)))
    make_blank(descriptor);
}

int cudnnBackendSetAttribute(struct descriptor *descriptor, int name, int type, int64_t count,
                             const void *values) {
  if (in_cudnn) return cudnn.set(descriptor, name, type, count, values);
  if (!descriptor || count < 0 || (count && !values)) return BAD_PARAMETER;
  if (type == DESCRIPTOR) {
    link_to(descriptor, name, count, values);
    return 0;
  }
  struct attribute *attribute = malloc(sizeof *attribute + count * size_of(type));
  if (!attribute) return ALLOCATION_FAILED;
  *attribute = (struct attribute){descriptor->attributes, name, count};
  if (count) memcpy(attribute->values, values, count * size_of(type));
  descriptor->attributes = attribute;
  if (name == HEURISTIC_MODE && count) descriptor->is_fallback = *(const int *)values == FALLBACK_MODE;
  /* The card takes the place of our handle. */
  if (descriptor->real && type != HANDLE && ASK(set, descriptor->real, name, type, count, values))
    make_blank(descriptor);
  return 0;
}

static void finalize_real(struct descriptor *descriptor) {
  int kind = descriptor->kind;
  int slot = kind == HEURISTIC ? HEURISTIC_CARD : kind == ENGINE ? ENGINE_CARD : kind == PLAN ? PLAN_CARD : 0;
  descriptor->is_final = true;
  if ((slot && ASK(set, descriptor->real, slot, DESCRIPTOR, 1, &card)) || ASK(finalize, descriptor->real))
    make_blank(descriptor);
}

int cudnnBackendFinalize(struct descriptor *descriptor) {
  if (in_cudnn) return cudnn.finalize(descriptor);
  if (!descriptor) return BAD_PARAMETER;
  if (descriptor->real && descriptor->kind != PLAN) finalize_real(descriptor);
  return 0;
}

static int get_real(struct descriptor *descriptor, int name, int type, int64_t room, int64_t *count,
                    void *values) {
  if (type != DESCRIPTOR || !values) return ASK(get, descriptor->real, name, type, room, count, values);
  void *reals[room + 1];
  if (!find_reals(values, room, reals)) return NOT_SUPPORTED;
  return ASK(get, descriptor->real, name, type, room, count, reals);
}

static int get_blank(struct descriptor *descriptor, int name, int type, int64_t room, int64_t *count,
                     void *values) {
  enum { WAS_SET = INT32_MIN };
  static const int64_t zero = 0, one = 1;
  struct attribute *attribute = descriptor->attributes;
  while (attribute && attribute->name != name) attribute = attribute->next;

  const void *answer = NULL;
  int64_t available = 1;
  switch (attribute ? WAS_SET : name) {
    case WAS_SET:
      answer = attribute->values;
      available = attribute->count;
      break;
    case HEURISTIC_RESULTS:
    case CONFIG_ENGINE:
    case PLAN_CONFIG:
      if (values && room > 0) make_blank(*(struct descriptor **)values);
      break;
    case CONFIG_KNOBS:
    case ENGINE_KNOBS:
    case ENGINE_NUMERICAL_NOTES:
    case ENGINE_BEHAVIOUR_NOTES: available = 0; break;
    case PLAN_WORKSPACE: answer = &descriptor->workspace; break;
    case CONFIG_WORKSPACE:
    case CONFIG_SHARED_MEMORY:
    case ENGINE_INDEX: answer = &zero; break;
    case GRAPH_ENGINE_COUNT: answer = &one; break;
    default: {
      char call[48];
      snprintf(call, sizeof call, "cudnnBackendGetAttribute(%d)", name);
      return unmodelled(call, NOT_SUPPORTED);
    }
  }
  if (values && room > 0 && room < available) available = room;
  if (values && room > 0 && answer) memcpy(values, answer, available * size_of(type));
  if (count) *count = available;
  return 0;
}

int cudnnBackendGetAttribute(struct descriptor *descriptor, int name, int type, int64_t room, int64_t *count,
                             void *values) {
  if (in_cudnn) return cudnn.get(descriptor, name, type, room, count, values);
  if (!descriptor || room < 0) return BAD_PARAMETER;
  if (name == PLAN_WORKSPACE) return get_blank(descriptor, name, type, room, count, values);
  /* torch reads some plans, to see whether they have a known fault. */
  if (descriptor->real && descriptor->kind == PLAN && !descriptor->is_final) finalize_real(descriptor);
  if (!descriptor->real) return get_blank(descriptor, name, type, room, count, values);
  if (name != HEURISTIC_RESULTS) return get_real(descriptor, name, type, room, count, values);
  /* With no GPU, an engine may be refused that a card would run, and that must not fail a test. After an
   * empty answer for a convolution, torch still asks for the fallback engines. */
  int64_t found = 0;
  bool torch_asks_again = descriptor->convolves && !descriptor->is_fallback;
  if (get_real(descriptor, name, type, room, &found, values) || !(found || torch_asks_again))
    return get_blank(descriptor, name, type, room, count, values);
  if (count) *count = found;
  return 0;
}

/* torch caches plans, so only this call recurs. */
int cudnnBackendExecute(void *handle, struct descriptor *plan) {
  if (!plan) return BAD_PARAMETER;
  if (!plan->is_exact) gpumem_report_once("cuDNN", __func__);
  if (plan->workspace) gpumem_report_once("workspace", __func__);
  return computed();
}

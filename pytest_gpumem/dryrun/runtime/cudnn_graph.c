/* cuDNN's graph interface, which torch uses for convolutions and attention. A descriptor gives back what it
 * was told. Any graph has one engine, with no quirks and no workspace. */
#include "runtime.h"

/* From cudnn_graph.h, which needs headers that the wheels leave out. */
enum { BAD_PARAMETER = 2000, NOT_SUPPORTED = 3000, ALLOCATION_FAILED = 4003 };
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
  HEURISTIC_RESULTS = 202,
  CONFIG_ENGINE = 300,
  CONFIG_KNOBS = 302,
  CONFIG_WORKSPACE = 303,
  CONFIG_SHARED_MEMORY = 304,
  PLAN_CONFIG = 401,
  PLAN_WORKSPACE = 402,
  GRAPH_ENGINE_COUNT = 802,
  ENGINE_INDEX = 1301,
  ENGINE_KNOBS = 1302,
  ENGINE_NUMERICAL_NOTES = 1303,
  ENGINE_BEHAVIOUR_NOTES = 1305,
};

struct attribute {
  struct attribute *next;
  int name;
  int64_t count;
  char values[];
};
struct descriptor {
  struct attribute *attributes;
};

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

int cudnnBackendCreateDescriptor(int type, struct descriptor **descriptor) {
  return (*descriptor = calloc(1, sizeof **descriptor)) ? 0 : ALLOCATION_FAILED;
}

int cudnnBackendDestroyDescriptor(struct descriptor *descriptor) {
  for (struct attribute *attribute = descriptor ? descriptor->attributes : NULL, *next; attribute;
       attribute = next) {
    next = attribute->next;
    free(attribute);
  }
  free(descriptor);
  return 0;
}

int cudnnBackendSetAttribute(struct descriptor *descriptor, int name, int type, int64_t count,
                             const void *values) {
  if (!descriptor || count < 0 || (count && !values)) return BAD_PARAMETER;
  if (type == DESCRIPTOR) return 0; /* links between descriptors decide nothing here */
  struct attribute *attribute = malloc(sizeof *attribute + count * size_of(type));
  if (!attribute) return ALLOCATION_FAILED;
  *attribute = (struct attribute){descriptor->attributes, name, count};
  if (count) memcpy(attribute->values, values, count * size_of(type));
  descriptor->attributes = attribute;
  return 0;
}

int cudnnBackendGetAttribute(struct descriptor *descriptor, int name, int type, int64_t room, int64_t *count,
                             void *values) {
  enum { WAS_SET = INT32_MIN };
  static const int64_t zero = 0, one = 1;
  if (!descriptor) return BAD_PARAMETER;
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
    case PLAN_CONFIG: break; /* the caller's blank descriptor will do */
    case CONFIG_KNOBS:
    case ENGINE_KNOBS:
    case ENGINE_NUMERICAL_NOTES:
    case ENGINE_BEHAVIOUR_NOTES: available = 0; break;
    case CONFIG_WORKSPACE:
    case PLAN_WORKSPACE:
    case CONFIG_SHARED_MEMORY:
    case ENGINE_INDEX: answer = &zero; break;
    case GRAPH_ENGINE_COUNT: answer = &one; break;
    default: {
      char call[48];
      snprintf(call, sizeof call, "%s(%d)", __func__, name);
      return unmodelled(call, NOT_SUPPORTED);
    }
  }
  if (values && room > 0 && room < available) available = room;
  if (values && room > 0 && answer) memcpy(values, answer, available * size_of(type));
  if (count) *count = available;
  return 0;
}

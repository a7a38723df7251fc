/* Copies and fills. The values library takes them over, if it is there.
 *
 * Otherwise what is read from a device is zero, with one exception: a small value that was copied there comes
 * back as it was, until any kernel runs. DistributedDataParallel sends its bookkeeping on such round trips,
 * and does not survive zeros. */
#include "ranks.h"

#define LARGEST_VALUE (256UL << 10)
#define MOST_BYTES (16UL << 20)
#define BOOKKEEPING 4096 /* charged for each value, which keeps the list short */

const struct gpumem_values *_Atomic values;

void gpumem_use_values(const struct gpumem_values *hooks) { values = hooks; }

static struct value {
  struct value *next;
  uintptr_t start;
  size_t size;
  char bytes[];
} *_Atomic known;
static size_t known_bytes;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* These three need the lock held. */

static void forget(uintptr_t start, size_t size) {
  struct value *kept = NULL;
  for (struct value *value = known, *next; value; value = next) {
    next = value->next;
    if (value->start < start + size && start < value->start + value->size) {
      known_bytes -= value->size + BOOKKEEPING;
      free(value);
    } else {
      value->next = kept;
      kept = value;
    }
  }
  known = kept;
}

static const char *recall(uintptr_t start, size_t size) {
  for (struct value *value = known; value; value = value->next)
    if (value->start <= start && start + size <= value->start + value->size)
      return value->bytes + (start - value->start);
  return NULL;
}

static void overwrite(uintptr_t start, const char *bytes, size_t size) {
  struct value *value = bytes && size <= LARGEST_VALUE ? malloc(sizeof *value + size) : NULL;
  if (value) memcpy(value->bytes, bytes, size); /* first, since `bytes` may be about to be forgotten */
  if (known_bytes > MOST_BYTES)
    forget(0, UINTPTR_MAX);
  else
    forget(start, size);
  if (!value) return;
  value->next = known;
  value->start = start;
  value->size = size;
  known = value;
  known_bytes += size + BOOKKEEPING;
}

int computed(void) {
  if (values) values->launch();
  if (!known) return 0;
  pthread_mutex_lock(&lock);
  forget(0, UINTPTR_MAX);
  pthread_mutex_unlock(&lock);
  return 0;
}

int read_uncomputed(size_t size) {
  return gpumem_read_unknown(values ? "a library's kernel gave it to the host" : "values are off", size);
}

const char *peek(const void *device, size_t size, char **bytes) {
  if (values) return values->peek(device, size, bytes);
  pthread_mutex_lock(&lock);
  const char *kept = recall((uintptr_t)device, size);
  *bytes = kept ? memcpy(allocated(size), kept, size) : NULL;
  pthread_mutex_unlock(&lock);
  return kept ? NULL : "values are off";
}

void put(void *device, const char *bytes, size_t size, const char *cause) {
  if (values) return values->put(device, bytes, size, cause);
  pthread_mutex_lock(&lock);
  overwrite((uintptr_t)device, cause ? NULL : bytes, size);
  pthread_mutex_unlock(&lock);
}

/* The addresses give the direction, whatever the caller says it is. */
static int copy(void *to, const void *from, size_t size) {
  if (size == 0) return 0;
  if (!to || !from) return cudaErrorInvalidValue;
  bool from_device = device_of(from) >= 0, to_device = device_of(to) >= 0;
  if (values && to_device) return values->write(to, from, size), 0;
  if (values && from_device) return values->read(to, from, size);
  pthread_mutex_lock(&lock);
  const char *bytes = from_device ? recall((uintptr_t)from, size) : from;
  if (to_device)
    overwrite((uintptr_t)to, bytes, size);
  else if (bytes)
    memmove(to, bytes, size);
  else
    memset(to, 0, size);
  pthread_mutex_unlock(&lock);
  return to_device || bytes ? 0 : read_uncomputed(size);
}

int cudaMemcpy(void *to, const void *from, size_t size) { return copy(to, from, size); }
ALSO_NAMED(cudaMemcpy, cudaMemcpyAsync)

int cudaMemcpyPeer(void *to, int to_device, const void *from, int from_device, size_t size) {
  return copy(to, from, size);
}
ALSO_NAMED(cudaMemcpyPeer, cudaMemcpyPeerAsync)

int cudaMemcpy2D(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width,
                 size_t height) {
  if (!values && device_of(to) >= 0) return computed();
  int status = 0;
  for (size_t row = 0; row < height && !status; row++)
    status = copy(to + row * to_pitch, from + row * from_pitch, width);
  return status;
}
ALSO_NAMED(cudaMemcpy2D, cudaMemcpy2DAsync)

int cudaMemset(void *start, int byte, size_t size) {
  if (is_pinned(start))
    memset(start, byte, size);
  else if (!values)
    computed();
  else if (size)
    values->fill(start, byte, size);
  return 0;
}
ALSO_NAMED(cudaMemset, cudaMemsetAsync)

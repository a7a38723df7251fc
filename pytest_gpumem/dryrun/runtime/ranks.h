/* NCCL, under torch's real ProcessGroupNCCL. Read nccl.c first, and the others as it calls them. */
#pragma once
#include "runtime.h"

enum { SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, SCALED_SUM };
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16 };

/* What all ranks must agree on. */
struct call {
  char name[16];
  size_t count;
  int type, op, root;
};

/* One rank's part in a call. Unknown if it has a cause, and otherwise all zero if it has no bytes. */
struct message {
  struct message *next;
  struct call call;
  bool is_direct; /* sends and collectives are two queues, which don't wait for each other */
  char cause[240];
  size_t size;
  char *bytes;
};

/* Zeroed. Most callers have no way to report a failure. */
static inline void *allocated(size_t size) {
  void *start = calloc(size, 1);
  if (!start) perror("gpumem: no host memory for a collective"), abort();
  return start;
}

/* copies.c: `peek` and `put` of values.h, also when values are off. */
INTERNAL const char *peek(const void *device, size_t size, char **bytes);
INTERNAL void put(void *device, const char *bytes, size_t size, const char *cause);

/* watch.c: an error that is the program's own, with the text that NCCL is asked for. */
INTERNAL __attribute__((format(printf, 2, 3))) int failure(int status, const char *format, ...);
INTERNAL const char *last_failure(void);

/* nccl_links.c. A link is one rank's end of the way to another. */
struct link;
INTERNAL int link_processes(struct link **links, int count, int rank, uint64_t id);
INTERNAL struct link *new_link(struct link *other_end); /* in this process; with none, to itself */
INTERNAL void close_link(struct link *link);
INTERNAL void post(struct link *link, struct message *message); /* takes it over, and doesn't wait */
INTERNAL int take(struct link *link, bool is_direct, const char *awaited, struct message **message);
INTERNAL void discard(struct message *message);
INTERNAL bool is_linked_to(pid_t process);

/* nccl_patience.c */
struct patience {
  double began, sampled_at, busy_at, used;
};
INTERNAL int check_patience(struct patience *patience, const char *awaited); /* returns a status */

/* nccl_arithmetic.c */
INTERNAL size_t width_of(int type);
INTERNAL void fold(void *total, const void *next, size_t count, int type, int op);
INTERNAL void scale(void *numbers, size_t count, int type, double factor); /* floating-point ones */
INTERNAL void divide(void *numbers, size_t count, int type, int divisor);  /* whole ones */
INTERNAL double number_at(const void *address, int type);

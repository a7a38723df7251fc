/* What the runtime and the library in values/native say to each other. The runtime works without it. */
#pragma once
#include <stddef.h>

struct gpumem_values {
  void (*launch)(void); /* a kernel would have run */
  void (*replay)(unsigned long long capture);
  void (*point_at)(const void *address); /* a launcher is checking an argument of its next kernel */
  void (*write)(void *device, const void *from, size_t size);
  void (*fill)(void *device, int byte, size_t size);
  int (*read)(void *host, const void *device, size_t size); /* returns a status */
  /* For collectives. Why the bytes are unknown, or else a copy of them to be freed. NULL bytes are all zero.
   */
  const char *(*peek)(const void *device, size_t size, char **bytes);
  void (*put)(void *device, const char *bytes, size_t size, const char *cause);
};

void gpumem_use_values(const struct gpumem_values *hooks);
int gpumem_is_on_device(const void *address);
unsigned long long gpumem_open_capture(void); /* 0 if no graph is being captured */

/* These may call Python: hold no lock. The first two return a status. */
int gpumem_read_unknown(const char *cause, size_t size);
int gpumem_refuse(const char *what);
void gpumem_report_once(const char *kind, const char *text);

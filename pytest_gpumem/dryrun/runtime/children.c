/* Tell the test that this process uses the device, in case it can't be measured. See measuring/children.py. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void announce_use(void) {
  static pid_t announced;
  const char *folder = announced == getpid() ? NULL : getenv("GPUMEM_CHILDREN");
  announced = getpid();
  if (!folder) return;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%d.used", folder, announced);
  int file = open(path, O_CREAT | O_WRONLY | O_CLOEXEC, 0600);
  if (file < 0) return;
  dprintf(file, "%s", program_invocation_short_name);
  close(file);
}

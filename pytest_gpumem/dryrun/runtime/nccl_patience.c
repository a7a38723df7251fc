/* When to stop waiting for a rank that is alive.
 *
 * A clock alone would fail a rank that is only slow. So the wait ends when the whole job has been idle for a
 * while: the other ranks, whatever else their launcher started, and all their children. */
#include "ranks.h"
#include <dirent.h>
#include <time.h>
#include <unistd.h>

#define IDLE_SECONDS 20
#define IDLE_SHARE 0.05  /* of one core */
#define MOST_SECONDS 600 /* torch's own timeout for NCCL */

struct process {
  pid_t id, parent;
  double used;
  bool is_in_job;
};

static bool read_process(const char *id, struct process *process) {
  char text[1024];
  snprintf(text, sizeof text, "/proc/%s/stat", id);
  FILE *file = atoi(id) ? fopen(text, "re") : NULL;
  if (!file) return false;
  text[fread(text, 1, sizeof text - 1, file)] = 0;
  fclose(file);
  double ticks[4]; /* its own and its ended children's, in user code and in the kernel */
  const char *fields = strrchr(text, ')'),
             *format = ") %*c %d %*s %*s %*s %*s %*s %*s %*s %*s %*s %lf %lf %lf %lf";
  if (!fields || sscanf(fields, format, &process->parent, ticks, ticks + 1, ticks + 2, ticks + 3) < 5)
    return false;
  process->id = atoi(id);
  process->used = (ticks[0] + ticks[1] + ticks[2] + ticks[3]) / sysconf(_SC_CLK_TCK);
  process->is_in_job = process->id == getpid() || process->id == getppid() || is_linked_to(process->id);
  return true;
}

/* Seconds of processor time, not counting this process's. */
static double used_by_job(void) {
  enum { MOST_PROCESSES = 1 << 15 };
  struct process *all = malloc(MOST_PROCESSES * sizeof *all);
  DIR *folder = all ? opendir("/proc") : NULL;
  size_t count = 0;
  for (struct dirent *entry; folder && count < MOST_PROCESSES && (entry = readdir(folder));)
    count += read_process(entry->d_name, all + count);
  if (folder) closedir(folder);
  double used = 0;
  for (bool grew = true; grew;) {
    grew = false;
    for (struct process *parent = all; parent < all + count; parent++)
      for (struct process *each = all; parent->is_in_job && each < all + count; each++)
        if (!each->is_in_job && each->parent == parent->id) grew = each->is_in_job = true;
  }
  for (struct process *each = all; each < all + count; each++)
    if (each->is_in_job && each->id != getpid()) used += each->used;
  free(all);
  return used;
}

int check_patience(struct patience *patience, const char *awaited) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  double now = time.tv_sec + time.tv_nsec / 1e9;
  if (!patience->began) *patience = (struct patience){now, now, now, -1};
  if (now < patience->sampled_at + 1) return 0;
  const char *setting = getenv("GPUMEM_DRY_RUN_PATIENCE");
  double limit = setting && atof(setting) > 0 ? atof(setting) : IDLE_SECONDS, used = used_by_job();
  if (patience->used < 0 || used < patience->used || used > patience->used + IDLE_SHARE * limit)
    patience->used = used, patience->busy_at = now;
  patience->sampled_at = now;
  bool is_idle = now >= patience->busy_at + limit;
  if (!is_idle && now < patience->began + limit + MOST_SECONDS) return 0;
  return failure(
      REMOTE_ERROR,
      "gpumem: waited %.0f s for %s%s. It has ended, skipped that call, or waits for something else. "
      "If it is only slow, set GPUMEM_DRY_RUN_PATIENCE to more seconds",
      now - patience->began, awaited, is_idle ? ", and no rank is at work" : "");
}

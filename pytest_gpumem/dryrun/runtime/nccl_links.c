/* Messages between ranks.
 *
 * Each pair has a Unix socket with an abstract name, so there is no file to leave behind, and a rank's end
 * closes however it dies. Such a name has no permissions: both ends check that the other is the same user.
 * A thread empties each socket into a queue, so that a send never waits for its receive. */
#include "ranks.h"
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct link {
  struct link *older, *other_end;
  int socket; /* -1 if it has none */
  pid_t process;
  bool has_ended;
  struct message *queue;
  pthread_mutex_t sending;
};

static struct link *newest; /* never freed: another thread may be waiting on one that is closed */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

void discard(struct message *message) {
  if (message) free(message->bytes);
  free(message);
}

/* A DataLoader's workers must not keep the sockets of a dead rank open. */
static void drop_in_fork(void) {
  lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
  for (struct link *link = newest; link; link = link->older) {
    if (link->socket >= 0) close(link->socket);
    *link = (struct link){link->older, .socket = -1, .has_ended = true, .sending = PTHREAD_MUTEX_INITIALIZER};
  }
}

struct link *new_link(struct link *other_end) {
  struct link *link = allocated(sizeof *link);
  pthread_mutex_lock(&lock);
  if (!newest) pthread_atfork(NULL, NULL, drop_in_fork);
  *link = (struct link){newest, other_end ?: link, -1, .sending = PTHREAD_MUTEX_INITIALIZER};
  if (other_end) other_end->other_end = link;
  newest = link;
  pthread_mutex_unlock(&lock);
  return link;
}

bool is_linked_to(pid_t process) {
  pthread_mutex_lock(&lock);
  struct link *link = newest;
  while (link && (link->has_ended || link->process != process)) link = link->older;
  pthread_mutex_unlock(&lock);
  return link;
}

/* With no message, the link has ended. */
static void deliver(struct link *link, struct message *message) {
  pthread_mutex_lock(&lock);
  struct message **last = &link->queue;
  while (*last) last = &(*last)->next;
  if ((*last = message)) message->next = NULL;
  link->has_ended |= !message;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

static bool transfer(int socket, void *bytes, size_t size, bool sends) {
  for (size_t done = 0; done < size;) {
    char *rest = (char *)bytes + done;
    ssize_t moved =
        sends ? send(socket, rest, size - done, MSG_NOSIGNAL) : recv(socket, rest, size - done, 0);
    if (moved == 0 || (moved < 0 && errno != EINTR)) return false;
    if (moved > 0) done += moved;
  }
  return true;
}

static void *receive_all(void *own_link) {
  struct link *link = own_link;
  for (struct message head; transfer(link->socket, &head, sizeof head, false);) {
    struct message *message = memcpy(allocated(sizeof head), &head, sizeof head);
    if (head.bytes && !transfer(link->socket, message->bytes = allocated(head.size), head.size, false)) {
      discard(message);
      break;
    }
    deliver(link, message);
  }
  deliver(link, NULL);
  pthread_mutex_lock(&link->sending);
  int socket = link->socket;
  link->socket = -1;
  close(socket);
  pthread_mutex_unlock(&link->sending);
  return NULL;
}

/* A rank that has gone is noticed by whoever next waits for it. */
void post(struct link *link, struct message *message) {
  if (link->other_end) return deliver(link->other_end, message);
  pthread_mutex_lock(&link->sending);
  if (transfer(link->socket, message, sizeof *message, true) && message->bytes)
    transfer(link->socket, message->bytes, message->size, true);
  pthread_mutex_unlock(&link->sending);
  discard(message);
}

int take(struct link *link, bool is_direct, const char *awaited, struct message **message) {
  struct patience patience = {0};
  for (;;) {
    pthread_mutex_lock(&lock);
    struct message **first = &link->queue;
    while (*first && (*first)->is_direct != is_direct) first = &(*first)->next;
    if ((*message = *first)) *first = (*first)->next;
    bool has_ended = link->has_ended;
    if (!*message && !has_ended) pthread_cond_timedwait(&changed, &lock, &(struct timespec){time(NULL) + 1});
    pthread_mutex_unlock(&lock);
    if (*message) return 0;
    if (has_ended)
      return failure(REMOTE_ERROR, "gpumem: waited for %s, but it has ended, failed or destroyed its group",
                     awaited);
    if (check_patience(&patience, awaited)) return REMOTE_ERROR;
  }
}

void close_link(struct link *link) {
  if (!link) return;
  pthread_mutex_lock(&link->sending);
  if (link->socket >= 0) shutdown(link->socket, SHUT_RDWR);
  pthread_mutex_unlock(&link->sending);
  deliver(link, NULL);
}

/* Joining. Each rank calls on those below it, and is called by those above. */

static int socket_error(void) {
  return failure(SYSTEM_ERROR, "gpumem: a dry run's ranks talk over Unix sockets, and one failed: %m");
}

static socklen_t name_socket(struct sockaddr_un *name, uint64_t id, int rank) {
  *name = (struct sockaddr_un){AF_UNIX};
  return offsetof(struct sockaddr_un, sun_path) + 1 + sprintf(name->sun_path + 1, "gpumem-%lx-%d", id, rank);
}

/* The process at the other end, or -1 if it is another user's. */
static pid_t own_process_at(int socket) {
  struct ucred other;
  bool known = !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other});
  return known && other.uid == geteuid() ? other.pid : -1;
}

static int start_link(struct link **link, int socket) {
  *link = new_link(NULL);
  (*link)->other_end = NULL;
  (*link)->socket = socket;
  (*link)->process = own_process_at(socket);
  sigset_t all, usual; /* signals are for the program's own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &usual);
  pthread_t thread;
  int error = pthread_create(&thread, NULL, receive_all, *link);
  pthread_sigmask(SIG_SETMASK, &usual, NULL);
  return (errno = error) ? socket_error() : pthread_detach(thread);
}

static int call_on(struct link **link, uint64_t id, int other, int rank) {
  struct sockaddr_un name;
  socklen_t length = name_socket(&name, id, other);
  int caller = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (caller < 0) return socket_error();
  if (!connect(caller, (struct sockaddr *)&name, length) && own_process_at(caller) >= 0 &&
      transfer(caller, &rank, sizeof rank, true))
    return start_link(link, caller);
  close(caller);
  usleep(5000);
  return 0;
}

static int answer(struct link **links, int count, int listener) {
  if (poll(&(struct pollfd){listener, POLLIN}, 1, 500) < 1) return 0;
  int other, caller = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
  if (caller < 0) return errno == EINTR ? 0 : socket_error();
  if (own_process_at(caller) >= 0 && transfer(caller, &other, sizeof other, false) && other >= 0 &&
      other < count && !links[other])
    return start_link(links + other, caller);
  close(caller);
  return 0;
}

int link_processes(struct link **links, int count, int rank, uint64_t id) {
  links[rank] = new_link(NULL);
  if (count == 1) return 0;
  struct sockaddr_un name;
  socklen_t length = name_socket(&name, id, rank);
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), status = 0;
  if (listener < 0) return socket_error();
  if (bind(listener, (struct sockaddr *)&name, length) || listen(listener, SOMAXCONN))
    status = socket_error();
  struct patience patience = {0};
  for (int other = 0; other < count; other++) {
    char awaited[80];
    sprintf(awaited, "rank %d of %d to join its group's first call", other, count);
    while (!status && !links[other]) {
      status = other < rank ? call_on(links + other, id, other, rank) : answer(links, count, listener);
      if (!status && !links[other]) status = check_patience(&patience, awaited);
    }
  }
  close(listener);
  return status;
}

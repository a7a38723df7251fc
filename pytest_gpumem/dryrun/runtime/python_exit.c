/* Let autograd's thread finish before Python shuts down.
 *
 * That thread drops a Python object just after backward() has returned. If the interpreter is closing by
 * then, torch aborts the process. With no GPU to wait for and few cores, a script that ends on backward()
 * loses that race most of the time. A short sleep among the exit handlers gives the thread Python's lock. */
#include "runtime.h"
#include <dlfcn.h>

#define PAUSE_SECONDS 0.05

/* Python's functions are looked up by name, since this library is loaded into other programs too. */
static int register_pause(void *unused) {
  void *(*import)(const char *) = dlsym(RTLD_DEFAULT, "PyImport_ImportModule");
  void *(*attribute)(void *, const char *) = dlsym(RTLD_DEFAULT, "PyObject_GetAttrString");
  void *(*call)(void *, const char *, const char *, ...) = dlsym(RTLD_DEFAULT, "PyObject_CallMethod");
  void (*clear_error)(void) = dlsym(RTLD_DEFAULT, "PyErr_Clear");
  if (!import || !attribute || !call || !clear_error) return 0;
  void *exit_module = import("atexit"), *time_module = exit_module ? import("time") : NULL;
  void *sleep = time_module ? attribute(time_module, "sleep") : NULL;
  if (!sleep || !call(exit_module, "register", "Od", sleep, PAUSE_SECONDS)) clear_error();
  return 0;
}

static void ask_python(void) {
  int (*is_running)(void) = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
  int (*run_on_main_thread)(int (*)(void *), void *) = dlsym(RTLD_DEFAULT, "Py_AddPendingCall");
  if (is_running && run_on_main_thread && is_running()) run_on_main_thread(register_pause, NULL);
}

void pause_at_python_exit(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, ask_python);
}

/* cuDNN runs many 1x1 convolutions as matrix products, in cuBLASLt. It finds that library's functions with
 * dlsym(), which passes ours by. The real ones fail with no GPU, and cuDNN then falls back on an engine that
 * copies its tensors, for a workspace that no card would take. So give cuDNN's engines another dlsym(). */
#include "runtime.h"
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

__thread bool cublas_was_offered_a_workspace;

static int (*get_preference)(void *preference, int name, void *value, size_t room, size_t *written);

int cublasLtMatmulAlgoGetHeuristic(SKIP_6, void *preference, int wanted, void *results, int *count);

static int note_the_offer(SKIP_6, void *preference, int wanted, void *results, int *count) {
  enum { MOST_WORKSPACE = 1 };
  size_t most, written;
  if (!get_preference || get_preference(preference, MOST_WORKSPACE, &most, sizeof most, &written) || most)
    cublas_was_offered_a_workspace = true;
  return cublasLtMatmulAlgoGetHeuristic(a, b, c, d, e, f, preference, wanted, results, count);
}

static void *ours_first(void *library, const char *name) {
  if (!strcmp(name, "cublasLtMatmulAlgoGetHeuristic")) {
    get_preference = dlsym(library, "cublasLtMatmulPreferenceGetAttribute");
    return note_the_offer;
  }
  bool is_cublas = !strncmp(name, "cublasLt", 8);
  void *ours = is_cublas ? dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name) : NULL;
  return ours ? ours : dlsym(library, name);
}

static uintptr_t dynamic_entry(struct link_map *library, int tag) {
  for (Elf64_Dyn *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag == tag) return entry->d_un.d_val;
  return 0;
}

bool lend_cublas_to_cudnn(void) {
  Dl_info cudnn;
  struct link_map *library;
  char path[4096];
  if (!dladdr(in_real_cudnn("cudnnGetVersion"), &cudnn)) return false;
  int folder = basename(cudnn.dli_fname) - cudnn.dli_fname;
  snprintf(path, sizeof path, "%.*slibcudnn_engines_precompiled.so.9", folder, cudnn.dli_fname);
  void *engines = dlopen(path, RTLD_LAZY);
  if (!engines || dlinfo(engines, RTLD_DI_LINKMAP, &library)) return false;

  Elf64_Rela *imports = (void *)dynamic_entry(library, DT_JMPREL);
  Elf64_Sym *symbols = (void *)dynamic_entry(library, DT_SYMTAB);
  const char *names = (void *)dynamic_entry(library, DT_STRTAB);
  for (size_t index = 0; index < dynamic_entry(library, DT_PLTRELSZ) / sizeof *imports; index++) {
    if (strcmp(names + symbols[ELF64_R_SYM(imports[index].r_info)].st_name, "dlsym")) continue;
    uintptr_t slot = library->l_addr + imports[index].r_offset, page = sysconf(_SC_PAGESIZE);
    if (mprotect((void *)(slot & -page), page, PROT_READ | PROT_WRITE)) return false;
    *(void **)slot = ours_first;
    return true;
  }
  return false;
}

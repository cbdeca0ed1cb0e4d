/* What the thread policy asks of OpenMP, with stand-ins for a build without it. */

#include <stddef.h>

/* Ends the calling thread's pool, and returns 0 if it could. This is omp_pause_resource_all. */
typedef int (*PauseFunction)(int kind);
#define EK_PAUSE_SOFT 1 /* omp_pause_soft, which headers before OpenMP 5 lack */

#ifdef _OPENMP
#include <dlfcn.h>
#include <omp.h>
#define EK_OPENMP 1

/* A process can hold several runtimes, so the search is confined to the one that our other calls reach. */
static void* find_in_runtime(const char* name) {
    Dl_info runtime;
    if (!dladdr((void*)omp_get_max_threads, &runtime)) return NULL;
    void* library = dlopen(runtime.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    return library ? dlsym(library, name) : NULL;
}

/* NULL if the runtime is older than OpenMP 5. Linking to the function would stop the import there, and
   another package may well have loaded such a runtime first. */
static PauseFunction find_pause_function(void) { return (PauseFunction)find_in_runtime("omp_pause_resource_all"); }

/* Whether the runtime is LLVM's or Intel's, which starts afresh in a forked child. Either can stand in for GNU's,
   so the compiler does not tell. The runtime is started here, so that its fork handlers are registered before ours. */
static int start_runtime_that_restarts(void) {
    if (!find_in_runtime("__kmpc_fork_call")) return 0;
    omp_get_dynamic();
    return 1;
}
#else
#define EK_OPENMP 0
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#define omp_set_num_threads(count) ((void)(count))
#define find_pause_function() NULL
#define start_runtime_that_restarts() 0
#endif

/* The part of Android's C library that Luthier uses, so that building needs no NDK. All of it is there at API 24.
 * It holds for x86-64, and for 32-bit and 64-bit ARM. Constants are the kernel's, except where marked. */
#pragma once

typedef __PTRDIFF_TYPE__ ssize_t;
typedef int pid_t;
typedef long pthread_t;
typedef struct cpu_set cpu_set_t;

struct timespec {
    long tv_sec, tv_nsec;
};
struct pollfd {
    int fd;
    short events, revents;
};
struct rlimit {
    unsigned long rlim_cur, rlim_max;
};

enum { AT_PAGESZ = 6, AT_HWCAP = 16, AT_HWCAP2 = 26 };
enum { CLOCK_MONOTONIC = 1 };
enum { EINTR = 4 };
enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129 };
enum { MADV_DONTNEED = 4, MADV_HUGEPAGE = 14, MADV_NOHUGEPAGE = 15 };
enum { MAP_SHARED = 1, MAP_PRIVATE = 2, MAP_ANONYMOUS = 0x20, MAP_NORESERVE = 0x4000 };
enum { O_RDONLY = 0, O_WRONLY = 1, O_CREAT = 0100, O_EXCL = 0200, O_NONBLOCK = 04000, O_CLOEXEC = 02000000 };
enum { POLLIN = 1 };
enum { PR_SET_PDEATHSIG = 1 };
enum { PROT_NONE = 0, PROT_READ = 1, PROT_WRITE = 2 };
enum { RLIMIT_CORE = 4 };
enum { SEEK_END = 2 };
enum { SIGILL = 4, SIGTRAP = 5, SIGABRT = 6, SIGBUS = 7, SIGFPE = 8, SIGKILL = 9, SIGSEGV = 11 };
enum { SIGTERM = 15, SIGCHLD = 17 };
enum { STDIN_FILENO = 0, STDOUT_FILENO = 1, STDERR_FILENO = 2 };
#if defined(__aarch64__)
enum { SYS_futex = 98, SYS_memfd_create = 279 };
enum { RTLD_NOW = 2 };
#elif defined(__x86_64__)
enum { SYS_futex = 202, SYS_memfd_create = 319 };
enum { RTLD_NOW = 2 };
#else
enum { SYS_futex = 240, SYS_memfd_create = 385 };
enum { RTLD_NOW = 0 }; /* bionic's own: on 32 bits, 2 means RTLD_GLOBAL */
#endif

#define MAP_FAILED ((void *)-1)
#define SIG_DFL ((void (*)(int))0)
#define WTERMSIG(status) ((status) & 0x7F)
#define WEXITSTATUS(status) ((status) >> 8 & 0xFF)
#define WIFSIGNALED(status) (WTERMSIG(status) != 0 && WTERMSIG(status) != 0x7F)
#define errno (*__errno())

#define NAN __builtin_nanf("")
#define fabs __builtin_fabs
#define fabsf __builtin_fabsf
#define isfinite __builtin_isfinite
#define isnan __builtin_isnan

int *__errno(void);
_Noreturn void _exit(int status);
int clock_gettime(int clock, struct timespec *time);
int close(int file);
char *dlerror(void);
void *dlopen(const char *path, int flags);
void *dlsym(void *library, const char *name);
int dup(int file);
int dup2(int file, int number);
pid_t fork(void);
unsigned long getauxval(unsigned long kind);
char *getenv(const char *name);
pid_t getpid(void);
pid_t getppid(void);
int kill(pid_t process, int number);
long lseek(int file, long offset, int whence);
int madvise(void *memory, size_t size, int advice);
void *mmap(void *near, size_t size, int protection, int flags, int file, long offset);
int mprotect(void *memory, size_t size, int protection);
int munmap(void *memory, size_t size);
int nanosleep(const struct timespec *time, struct timespec *left);
int open(const char *path, int flags, ...);
void perror(const char *text);
int pipe(int ends[2]);
int poll(struct pollfd *files, unsigned count, int milliseconds);
int prctl(int option, ...);
int pthread_create(pthread_t *thread, const void *attributes, void *(*function)(void *), void *argument);
int pthread_join(pthread_t thread, void **result);
void qsort(void *items, size_t count, size_t size, int (*compare)(const void *, const void *));
ssize_t read(int file, void *data, size_t size);
void *realloc(void *memory, size_t size);
int rename(const char *old_path, const char *new_path);
int sched_getaffinity(pid_t thread, size_t size, cpu_set_t *cores);
int sched_getcpu(void);
int sched_setaffinity(pid_t thread, size_t size, const cpu_set_t *cores);
int sched_yield(void);
int setrlimit(int resource, const struct rlimit *limit);
void (*signal(int number, void (*handler)(int)))(int);
char *strerror(int number);
char *strsignal(int number);
long syscall(long number, ...);
int unlink(const char *path);
pid_t waitpid(pid_t process, int *status, int options);
ssize_t write(int file, const void *data, size_t size);

/* Kernels for whole libraries, which may call only the few libc functions that the runtime does. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define KERNEL(name)                                                                                    \
    int32_t name(__attribute__((unused)) void *const *arguments, __attribute__((unused)) int64_t begin, \
                 __attribute__((unused)) int64_t end, __attribute__((unused)) void *scratch,    \
                 __attribute__((unused)) int64_t done)

/* Appends a letter to a file in the agent's working folder. */
static int32_t note(char letter) {
    int file = open("diary", O_WRONLY | O_APPEND);
    syscall(SYS_write, file, &letter, 1);
    return close(file) != 0;
}

KERNEL(note_a) { return note('a'); }
KERNEL(note_b) { return note('b'); }
KERNEL(naps) { return nanosleep(&(struct timespec){0, 2000000}, NULL) != 0; }
KERNEL(checks_index) { return *(int64_t *)arguments[0] > 1; }
KERNEL(traps) { __asm__ volatile("ud2"); return 0; }

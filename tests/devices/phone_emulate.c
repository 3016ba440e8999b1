/* Preloaded into the stand-in phone's shell: starts Android's programs through the folder's `emulator` script. */
#include "system.h"

int execve(const char *path, char *const arguments[], char *const environment[]) {
    char header[1024] = {0}, emulator[1024];
    system_read_text(path, header, sizeof header);
    if (!memmem(header, sizeof header, "/system/bin/linker", 18)) return syscall(SYS_execve, path, arguments, environment);
    snprintf(emulator, sizeof emulator, "%s/emulator", getenv("PHONE_ROOT"));
    return syscall(SYS_execve, emulator, (const char *[]){emulator, path, arguments[1], NULL}, environment);
}

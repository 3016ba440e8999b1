/* files.h on Linux and Android. */
#include "system.h"

#include "files.h"

enum { NO_SUCH_FILE = 2 }; /* ENOENT */

/* A pipe must not make us wait. */
static int open_to_read(const char *path) { return open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC); }

const char *luthier_map_file(const char *path, size_t *size, const char **reason) {
    int file = open_to_read(path);
    char first;
    long length = file < 0 || read(file, &first, 1) < 0 ? -1 : (long)lseek(file, 0, SEEK_END);
    void *memory = length > 0 ? mmap(NULL, (size_t)length, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
    if (memory == MAP_FAILED) *reason = length ? strerror(errno) : "it is empty";
    if (file >= 0) close(file);
    *size = memory == MAP_FAILED ? 0 : (size_t)length;
    return memory == MAP_FAILED ? NULL : memory;
}

void luthier_unmap_file(const char *memory, size_t size) {
    if (memory) munmap((void *)memory, size);
}

bool luthier_is_vacant(const char *path) {
    int file = open_to_read(path);
    if (file < 0) return errno == NO_SUCH_FILE;
    /* /dev/null and pipes may seem empty too, but cannot be mapped. */
    char first;
    void *page = mmap(NULL, 1, PROT_READ, MAP_PRIVATE, file, 0);
    bool is_empty = page != MAP_FAILED && read(file, &first, 1) == 0;
    if (page != MAP_FAILED) munmap(page, 1);
    close(file);
    return is_empty;
}

bool luthier_replace_file(const char *path, const void *data, size_t size) {
    char draft[LUTHIER_LONGEST_PATH];
    int length = snprintf(draft, sizeof draft, "%s.%x-%llx", path, (unsigned)system_process(),
                          (unsigned long long)system_nanoseconds());
    int file = length < (int)sizeof draft ? open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666) : -1;
    if (file < 0) return false;
    size_t done = 0;
    for (ssize_t count; done < size && (count = write(file, (const char *)data + done, size - done)) > 0;)
        done += (size_t)count;
    bool is_placed = close(file) == 0 && done == size && rename(draft, path) == 0;
    if (!is_placed) unlink(draft);
    return is_placed;
}

static uintptr_t read_address(const char **text) {
    static const char DIGITS[] = "0123456789abcdef";
    uintptr_t address = 0;
    for (const char *digit; (digit = memchr(DIGITS, **text, 16)); ++*text)
        address = address * 16 + (uintptr_t)(digit - DIGITS);
    return address;
}

/* The path in a line "start-end permissions offset device inode path", if that mapping holds this code. */
static bool take_own_path(const char *line, char *path, size_t capacity) {
    static const char DELETED[] = " (deleted)"; /* as after a new library has been renamed over this one */
    uintptr_t own = (uintptr_t)take_own_path;
    if (read_address(&line) > own || *line++ != '-' || read_address(&line) <= own) return false;
    if (!(line = strchr(line, '/'))) return false;
    size_t length = strlen(line), mark = sizeof DELETED - 1;
    if (length > mark && strcmp(line + length - mark, DELETED) == 0) length -= mark;
    if (length >= capacity) return false;
    memcpy(path, line, length);
    path[length] = '\0';
    return true;
}

/* Unlike dladdr, the kernel's list needs no libdl, and its paths do not depend on the working folder. */
bool luthier_own_path(char *path, size_t capacity) {
    int file = open_to_read("/proc/self/maps");
    if (file < 0) return false;
    char chunk[1024], line[LUTHIER_LONGEST_PATH + 128];
    size_t length = 0;
    bool found = false;
    for (ssize_t count; !found && (count = read(file, chunk, sizeof chunk)) > 0;)
        for (ssize_t i = 0; i < count && !found; i++) {
            if (chunk[i] == '\n') {
                line[length] = '\0';
                length = 0;
                found = take_own_path(line, path, capacity);
            } else if (length < sizeof line - 1) {
                line[length++] = chunk[i];
            }
        }
    close(file);
    return found;
}

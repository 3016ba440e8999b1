/* The files that a library may read or write at open. Paths are UTF-8. */
#ifndef LUTHIER_FILES_H
#define LUTHIER_FILES_H

#include <stdbool.h>
#include <stddef.h>

/* A whole regular file, read-only, on pages that system_release may drop. NULL if it is empty or cannot be read, and
 * then `reason` is a few words on why. */
const char *luthier_map_file(const char *path, size_t *size, const char **reason);
void luthier_unmap_file(const char *memory, size_t size);
/* Puts a whole new file at `path`, or leaves what was there. */
bool luthier_replace_file(const char *path, const void *data, size_t size);
/* The folder of the library or program that holds this code, with its last separator. */
bool luthier_own_folder(char *folder, size_t capacity);

#endif

/* Runs a routine: a plan's steps, or those that pack a variant's weights. */
#ifndef LUTHIER_ROUTINE_H
#define LUTHIER_ROUTINE_H

#include "program.h"

/* What routines run with. */
typedef struct {
    luthier_pool *pool;
    char **bases;    /* by an address's `base` */
    void **pointers; /* room for any routine's addresses */
} luthier_machine;

/* Adds each call's time to `seconds[kernel]`, for kernels below `capacity`. */
int luthier_execute(const luthier_machine *machine, const luthier_routine *routine, double *seconds, size_t capacity,
                    luthier_error *error);

#endif

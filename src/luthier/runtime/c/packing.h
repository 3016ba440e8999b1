/* Packed weights: made by a variant's first context, and freed by its last. */
#ifndef LUTHIER_PACKING_H
#define LUTHIER_PACKING_H

#include "routine.h"

/* Sets the machine's LUTHIER_PACKED base, which stays NULL on failure. */
int luthier_acquire_packed(const luthier_variant *variant, const luthier_machine *machine, luthier_error *error);
void luthier_release_packed(const luthier_variant *variant);

#endif

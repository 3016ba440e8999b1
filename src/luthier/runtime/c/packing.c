#include "system.h"

#include "error.h"
#include "packing.h"

/* The process that holds the lock, or 0. If that is another process, a fork left the holder behind and the lock is
 * free. What it guards is sound even then, since `memory` is set only while it is whole. */
static _Atomic uint32_t holder;

static void lock(void) {
    uint32_t process = system_process();
    while (atomic_exchange(&holder, process) == process) system_wait(&holder, process);
}

static void unlock(void) {
    atomic_store(&holder, 0);
    system_wake_all(&holder);
}

static int pack(const luthier_variant *variant, const luthier_machine *machine, luthier_error *error) {
    char *memory = machine->bases[LUTHIER_PACKED] = system_map(variant->packed_size);
    if (!memory)
        return luthier_fail(error, LUTHIER_NO_RESOURCES, "no memory for %zu bytes of weights", variant->packed_size);
    int status = luthier_execute(machine, &variant->prepare, NULL, 0, error);
    /* Reading one weight maps its neighbours' pages too, some of which had been released already. */
    if (variant->prepare.step_count) system_release(luthier_this_program.weights, luthier_this_program.weights_size);
    if (status == LUTHIER_OK)
        variant->packed->memory = memory;
    else
        system_unmap(memory, variant->packed_size);
    return status;
}

int luthier_acquire_packed(const luthier_variant *variant, const luthier_machine *machine, luthier_error *error) {
    lock();
    int status = variant->packed->memory ? LUTHIER_OK : pack(variant, machine, error);
    if (status == LUTHIER_OK) variant->packed->users++;
    machine->bases[LUTHIER_PACKED] = variant->packed->memory;
    unlock();
    return status;
}

void luthier_release_packed(const luthier_variant *variant) {
    char *unused = NULL;
    lock();
    if (--variant->packed->users == 0) {
        unused = variant->packed->memory;
        variant->packed->memory = NULL;
    }
    unlock();
    system_unmap(unused, variant->packed_size);
}

/* What this machine offers. Built for the baseline CPU, like all of the runtime. */
#ifndef LUTHIER_CPU_H
#define LUTHIER_CPU_H

#include <stdbool.h>
#include <stdint.h>

/* The features that both the CPU and the operating system support. */
typedef struct {
    uint64_t features;
} luthier_cpu;

luthier_cpu luthier_detect_cpu(void);
/* `feature` is LLVM's name. One that is not known here counts as missing. */
bool luthier_cpu_has(luthier_cpu cpu, const char *feature);

/* The cores that this thread may run on, held to the CPU quota of the process's control groups. */
int32_t luthier_usable_cores(void);
/* The tightest quota, in whole cores, on the groups that the file `membership` lists under `mount`; or INT32_MAX. */
int32_t luthier_quota_cores(const char *membership, const char *mount);

#endif

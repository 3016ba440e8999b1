/* Reads the caller's options. */
#include "core.h"

#define END_OF(field) (offsetof(luthier_options, field) + sizeof(luthier_options){0}.field)

/* A later version's first field would lie in padding at the end, which a caller need not have zeroed. */
_Static_assert(END_OF(seed) == sizeof(luthier_options), "the options must not end in padding");

/* What the environment asks for, or 0. */
static int default_threads(int32_t *threads, luthier_error *error) {
    static const char *const names[] = {"LUTHIER_NUM_THREADS", "TVM_NUM_THREADS"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *text = getenv(names[i]), *at = text;
        if (!text) continue;
        while (*at == ' ') at++;
        int64_t count = system_read_number(&at, 10);
        while (*at == ' ') at++;
        if (*at || count > LUTHIER_MOST_THREADS)
            return luthier_fail(error, LUTHIER_BAD_ARGUMENT,
                                "%s is '%.40s'; set it to a count from 1 to %d, or unset it", names[i], text,
                                LUTHIER_MOST_THREADS);
        if ((*threads = (int32_t)count)) return LUTHIER_OK;
    }
    return LUTHIER_OK;
}

/* The caller's header may be older or newer than the library. */
static int copy_known(const luthier_options *given, luthier_options *options, luthier_error *error) {
    static const size_t ENDS[] = {END_OF(threads),          END_OF(variant),      END_OF(pin),
                                  END_OF(weights_path),     END_OF(weights_size), END_OF(cache_dir),
                                  END_OF(calibration_path), END_OF(calibrate_ms), END_OF(gpu),
                                  END_OF(seed)};
    /* Every version of the options has `threads`, so a size left at zero is safe to read that far. */
    size_t size = given->size ? given->size : END_OF(threads), whole = 0;
    if (size < END_OF(threads) || size > SYSTEM_PAGE)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "options.size is %zu; set it to sizeof(luthier_options)",
                            size);
    for (size_t i = 0; i < sizeof ENDS / sizeof *ENDS && ENDS[i] <= size; i++) whole = ENDS[i];
    memcpy(options, given, whole);
    for (size_t i = sizeof *options; i < size; i++)
        if (((const char *)given)[i])
            return luthier_fail(error, LUTHIER_BAD_ARGUMENT,
                                "an option is set that this library is too old to know; build it again");
    return LUTHIER_OK;
}

int luthier_read_options(const luthier_options *given, luthier_options *options, luthier_error *error) {
    *options = (luthier_options){0};
    int status = given ? copy_known(given, options, error) : LUTHIER_OK;
    if (status != LUTHIER_OK) return status;
    if (options->threads < 0 || options->threads > LUTHIER_MOST_THREADS)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "cannot run on %d threads; give 1 to %d, or 0 for the default",
                            (int)options->threads, LUTHIER_MOST_THREADS);
    if (options->cores < LUTHIER_CORES_DEFAULT || options->cores > LUTHIER_CORES_SLOW)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "options.cores is %d; set it to one of LUTHIER_CORES_*",
                            (int)options->cores);
    if (options->weights_path && options->weights_data)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "both weights_path and weights_data are set; set only one");
    if (options->weights_size && !options->weights_data)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "options.weights_size is set, and weights_data is NULL");
    if (options->calibrate_ms < 0)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "options.calibrate_ms is %lld; set it to 0 or more",
                            (long long)options->calibrate_ms);
    if (options->gpu < 0 || options->gpu > INT32_MAX)
        return luthier_fail(error, LUTHIER_BAD_ARGUMENT, "options.gpu is %lld; set it to a device's number, from 0",
                            (long long)options->gpu);
    return options->threads ? LUTHIER_OK : default_threads(&options->threads, error);
}

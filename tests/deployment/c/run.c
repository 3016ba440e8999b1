/* Opens with the options given as NAME=VALUE, checks every case, and says what was chosen. Each line on standard input
 * repeats that. A refusal to open is printed, and its status becomes the program's. */
#include "cases.h"

#include "luthier.h"

extern const luthier_table luthier_function_table;

static void set_option(luthier_options *options, char *name) {
    char *value = strchr(name, '=');
    CHECK(value);
    *value++ = '\0';
    if (strcmp(name, "threads") == 0) options->threads = atoi(value);
    else if (strcmp(name, "variant") == 0) options->variant = value;
    else if (strcmp(name, "cores") == 0) options->cores = atoi(value);
    else if (strcmp(name, "pin") == 0) options->pin = atoi(value);
    else CHECK(!"a known option");
}

int main(int count, char **arguments) {
    luthier_options options = {.size = sizeof options};
    for (int i = 1; i < count; i++) set_option(&options, arguments[i]);
    read_cases();
    det_context *context;
    luthier_error error;
    int status = det_open(&options, &context, &error);
    if (status) {
        CHECK(!context);
        puts(error.message);
        return status;
    }
    do {
        run_cases(context);
        const luthier_context *opened = (luthier_context *)context;
        const luthier_table *table = &luthier_function_table;
        printf("variant=%s threads=%d\n", table->variant(opened), table->threads(opened));
        fflush(stdout);
    } while (getchar() == '\n');
    det_close(context);
    return 0;
}

/* A child runs and closes a context that it inherited, or only closes it, and the parent goes on. */
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"

int main(void) {
    read_cases();
    det_context *context = open_on(3);
    for (int child = 0; child < 6; child++) {
        run_cases(context);
        if (fork() == 0) {
            alarm(60); /* ends a child that waits for workers which it does not have */
            if (child % 2) run_cases(context);
            det_close(context);
            context = open_on(2);
            run_cases(context);
            det_close(context);
            _exit(0);
        }
        run_cases(context);
        int status;
        CHECK(wait(&status) > 0 && status == 0);
    }
    det_close(context);
    return 0;
}

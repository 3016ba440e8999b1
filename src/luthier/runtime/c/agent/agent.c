/* The agent's main loop. It ends when its input does. */
#include "agent.h"

const char *agent_path;

int main(int count, char **arguments) {
    /* With an argument, it only shows that it runs here. */
    if (count > 1) return write(STDOUT_FILENO, "luthier agent\n", 14) < 0;
    agent_path = arguments[0];
    /* Crashes are routine here, and must leave no core files. */
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    /* If this is inherited as ignored, children vanish with their statuses. */
    signal(SIGCHLD, SIG_DFL);
    wire_open();
    for (;;) {
        request incoming;
        request_receive(&incoming);
        /* Some GPUs serve one process at a time, and a whole model may need all of their memory. */
        if (incoming.kind != FRAME_BATCH && incoming.kind != FRAME_READ) release_gpu();
        switch (incoming.kind) {
        case FRAME_HELLO: answer_hello(&incoming); break;
        case FRAME_BATCH: answer_batch(&incoming); break;
        case FRAME_MODEL: answer_model(&incoming); break;
        case FRAME_READ: answer_read(&incoming); break;
        case FRAME_KEEP: answer_keep(&incoming); break;
        case FRAME_RUN: answer_run(&incoming); break;
        case FRAME_PEAK: answer_peak(&incoming); break;
        case FRAME_GPU: answer_gpu(&incoming); break;
        default: refuse("unknown kind of request: %d", incoming.kind);
        }
        request_release(&incoming);
    }
}

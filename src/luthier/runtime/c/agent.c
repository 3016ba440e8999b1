/* The agent's main loop. It ends when its input does. */
#include "agent.h"

#include <signal.h>
#include <sys/resource.h>

static void answer_hello(const request *incoming) {
    if (request_complete(incoming)) send_frame(FRAME_ANSWER);
}

int main(void) {
    /* Crashes are routine here, and must leave no core files. */
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    /* If this is inherited as ignored, children vanish with their statuses. */
    signal(SIGCHLD, SIG_DFL);
    wire_open();
    for (;;) {
        request incoming;
        request_receive(&incoming);
        switch (incoming.kind) {
        case FRAME_HELLO: answer_hello(&incoming); break;
        case FRAME_BATCH: answer_batch(&incoming); break;
        case FRAME_MODEL: answer_model(&incoming); break;
        case FRAME_PEAK: answer_peak(&incoming); break;
        default: refuse("unknown kind of request: %d", incoming.kind);
        }
        request_release(&incoming);
    }
}

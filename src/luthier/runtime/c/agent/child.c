/* Runs work in a forked child, gives it its library, and says how it ended. */
#include "agent.h"

/* Seldom, because each look at the child takes a core from it for some microseconds. */
#define WATCH_MILLISECONDS 50
#define BUSY_SECONDS 1.0
#define START_ALLOWANCE 60.0
/* Work whose child is killed this often is taken to be the cause: it may use up the memory. */
#define MOST_KILLS 3
/* A child that has stayed on ends after so long without work, since another program may want its GPU. */
#define WAITING_MILLISECONDS 15000

/* Shared with the child. Both run one program, so a pointer to a string literal means the same in each. */
static struct progress {
    _Atomic double deadline;
    double allowance;
    int64_t subject;
    const char *activity;
    bool is_building, finished, stays;
    verdict verdict;
} *progress;

/* Returns false, for the caller to pass on. */
bool condemn(verdict *result, enum failure failure, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result->message, sizeof result->message, format, arguments);
    va_end(arguments);
    result->failure = failure;
    return false;
}

/* From now on `subject` answers for a crash, and for taking longer than `allowance` seconds. */
void child_begins(int64_t subject, const char *activity, double allowance) {
    atomic_store(&progress->deadline, now() + allowance);
    progress->subject = subject;
    progress->activity = activity;
    progress->allowance = allowance;
    progress->is_building = false;
}

/* The same, for time that a driver's compiler takes. */
void child_begins_building(int64_t subject, const char *activity, double allowance) {
    child_begins(subject, activity, allowance);
    progress->is_building = true;
}

void child_fails(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(progress->verdict.message, MESSAGE_SIZE, format, arguments);
    va_end(arguments);
    progress->verdict.failure = FAILURE_CRASHED;
    _exit(1);
}

static const char *signal_name(int number) {
    switch (number) {
    case SIGSEGV: return "SIGSEGV";
    case SIGBUS: return "SIGBUS";
    case SIGILL: return "SIGILL";
    case SIGFPE: return "SIGFPE";
    case SIGTRAP: return "SIGTRAP";
    case SIGABRT: return "SIGABRT";
    case SIGKILL: return "SIGKILL";
    default: return "a signal";
    }
}

/* Whether the child wrote to `lifeline`, or closed it by ending, before its deadline. */
static bool reports_in_time(int lifeline) {
    static double last_sign_of_life;
    for (;;) {
        if (now() - last_sign_of_life > BUSY_SECONDS) {
            send_frame(FRAME_BUSY);
            last_sign_of_life = now();
        }
        if (wire_wait(lifeline, WATCH_MILLISECONDS)) return true;
        if (now() > atomic_load(&progress->deadline)) return false;
    }
}

static ending judge(bool in_time, int status) {
    ending end = {progress->verdict, progress->subject};
    if (progress->finished || end.verdict.failure) return end;
    if (!in_time && progress->is_building)
        condemn(&end.verdict, FAILURE_BUILD_TIMEOUT, "%s took longer than %g s; --build-timeout sets the limit",
                progress->activity, progress->allowance);
    else if (!in_time)
        condemn(&end.verdict, FAILURE_TIMEOUT, "%s took longer than the limit of %g s", progress->activity,
                progress->allowance);
    else if (WIFSIGNALED(status))
        condemn(&end.verdict, FAILURE_CRASHED, "%s (%s) during %s", signal_name(WTERMSIG(status)),
                strsignal(WTERMSIG(status)), progress->activity);
    else
        condemn(&end.verdict, FAILURE_CRASHED, "exit with status %d during %s", WEXITSTATUS(status),
                progress->activity);
    return end;
}

/* No fault of any job: the client finds the agent lost, and tries again. */
static _Noreturn void give_up(void) {
    perror("the agent cannot start a process");
    _exit(1);
}

typedef struct {
    pid_t process; /* 0 if there is none */
    void (*work)(void *);
    int lifeline, orders[2]; /* the agent keeps both ends of `orders`, so that writing never raises SIGPIPE */
    buffer shared;
} child;

/* The one that has stayed on. */
static child waiting;

void child_stays(void) { progress->stays = true; }

static _Noreturn void serve(const child *own, void *argument, int lifeline) {
    struct pollfd orders = {.fd = own->orders[0], .events = POLLIN};
    char byte = 0;
    do {
        keep_to_chosen_cores();
        own->work(argument);
        progress->finished = true;
    } while (progress->stays && write(lifeline, &byte, 1) == 1 && poll(&orders, 1, WAITING_MILLISECONDS) == 1 &&
             read(orders.fd, &byte, 1) == 1);
    _exit(0);
}

static void reset_progress(const child *own) {
    progress = memset(own->shared.data, 0, sizeof *progress);
    child_begins(-1, "loading", START_ALLOWANCE);
}

static child start(void (*work)(void *), void *argument) {
    child own = {.work = work};
    int lifeline[2];
    if (!buffer_create_shared(&own.shared, sizeof *progress) || pipe(lifeline) || pipe(own.orders)) give_up();
    reset_progress(&own);
    pid_t agent = getpid();
    if ((own.process = fork()) < 0) give_up();
    if (own.process == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() != agent) _exit(1);
        wire_leave_to_parent();
        serve(&own, argument, lifeline[1]);
    }
    close(lifeline[1]);
    own.lifeline = lifeline[0];
    return own;
}

static child resume(void) {
    child own = waiting;
    waiting.process = 0;
    reset_progress(&own);
    if (write(own.orders[1], "", 1) != 1) give_up();
    return own;
}

/* Waits for its end, and returns its status. */
static int reap(const child *own) {
    int status = 0;
    close(own->lifeline), close(own->orders[0]), close(own->orders[1]);
    while (waitpid(own->process, &status, 0) < 0 && errno == EINTR) {}
    return status;
}

void dismiss_child(void) {
    if (!waiting.process) return;
    kill(waiting.process, SIGKILL);
    reap(&waiting);
    buffer_release(&waiting.shared);
    waiting.process = 0;
}

/* `was_killed`: by another process, since no fault raises those signals. */
static ending await_end(child own, bool *was_killed) {
    char byte;
    bool in_time = reports_in_time(own.lifeline);
    *was_killed = false;
    if (in_time && read(own.lifeline, &byte, 1) == 1) {
        waiting = own;
        return judge(true, 0);
    }
    if (!in_time) kill(own.process, SIGKILL);
    int status = reap(&own);
    ending end = judge(in_time, status);
    bool is_foreign = WIFSIGNALED(status) && (WTERMSIG(status) == SIGKILL || WTERMSIG(status) == SIGTERM);
    *was_killed = in_time && is_foreign && !progress->finished;
    buffer_release(&own.shared);
    return end;
}

/* A kill from outside is no fault of the work, which must therefore bear being started again. Nor is the end of a
 * child that had stayed on: it may have tired of waiting, or suffered from its earlier work. */
ending run_in_child(void (*work)(void *), void *argument) {
    bool was_killed;
    if (waiting.process && waiting.work == work) {
        ending end = await_end(resume(), &was_killed);
        if (end.verdict.failure != FAILURE_CRASHED) return end;
    }
    for (int kills = 1;; kills++) {
        ending end = await_end(start(work, argument), &was_killed);
        if (!was_killed || kills == MOST_KILLS) return end;
    }
}

/* False if the child failed, and then the request has been refused. */
bool run_or_refuse(void (*work)(void *), void *argument) {
    ending end = run_in_child(work, argument);
    if (end.verdict.failure) refuse("%s", end.verdict.message);
    return !end.verdict.failure;
}

static bool write_parts(int file, const span *parts, size_t count) {
    for (const span *part = parts; part < parts + count; part++)
        if (!system_write_all(file, part->data, part->size)) return false;
    return true;
}

/* Old kernels have no files in memory, and some policies forbid running them. The agent's own folder allows it. */
static void *load_from_folder(const span *parts, size_t count) {
    static int loaded;
    char path[4096];
    snprintf(path, sizeof path, "%s-%d-%d.so", agent_path, (int)getpid(), loaded++);
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0700);
    bool stored = file >= 0 && write_parts(file, parts, count) && close(file) == 0;
    int cause = errno;
    void *handle = stored ? dlopen(path, RTLD_NOW) : NULL;
    unlink(path);
    if (!stored) child_fails("the library cannot be stored: %s", strerror(cause));
    if (!handle) child_fails("the library does not load: %s", dlerror());
    return handle;
}

/* Loads the library that the parts make up, and leaves no file behind. The loader knows libraries by their paths, so
 * the descriptor stays open, and a later library gets another. */
void *child_load(const span *parts, size_t count) {
    int file = (int)syscall(SYS_memfd_create, "luthier", 0);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    void *handle = file >= 0 && write_parts(file, parts, count) ? dlopen(path, RTLD_NOW) : NULL;
    if (handle) return handle;
    close(file);
    return load_from_folder(parts, count);
}

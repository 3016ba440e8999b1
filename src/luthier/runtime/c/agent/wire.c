/* Reading requests and writing answers. Every supported processor is little-endian, as the frames are. */
#include "agent.h"

#define PROTOCOL_VERSION 7
#define MAGIC "LTHR"
#define LARGEST_PAYLOAD ((uint64_t)(SIZE_MAX > UINT32_MAX ? LARGEST_BUFFER >> 7 : LARGEST_BUFFER))
#define IDLE_MILLISECONDS 500

typedef struct {
    char magic[4];
    uint16_t version, kind;
    uint64_t size;
} header;

union allocation {
    union allocation *next;
    max_align_t alignment;
};

static int output;
static pid_t client;
static struct {
    uint8_t *data;
    size_t size, capacity;
} outgoing;

static void *require_memory(void *memory) {
    if (memory) return memory;
    perror("the agent is out of memory");
    _exit(1);
}

void wire_open(void) {
    client = getppid();
    /* Whatever loaded code prints must not land among the frames. */
    output = dup(STDOUT_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
}

void wire_leave_to_parent(void) {
    close(STDIN_FILENO);
    close(output);
}

/* Whether `file` became readable in time. Ends the agent if its client has gone. A closed pipe alone does not
 * tell, since processes that the client forked may hold it open. */
bool wire_wait(int file, int milliseconds) {
    struct pollfd files[] = {{.fd = file, .events = POLLIN}, {.fd = output}};
    poll(files, 2, milliseconds);
    if (files[1].revents || getppid() != client) _exit(0);
    return files[0].revents != 0;
}

static bool receive_exactly(void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        if (!wire_wait(STDIN_FILENO, IDLE_MILLISECONDS)) continue;
        ssize_t count = read(STDIN_FILENO, (uint8_t *)data + done, size - done);
        if (count == 0 || (count < 0 && errno != EINTR)) return false;
        if (count > 0) done += (size_t)count;
    }
    return true;
}

/* After a bad header there is no telling where the next frame starts, so the agent ends. */
void request_receive(request *incoming) {
    header head;
    uint8_t *payload;
    if (!receive_exactly(&head, sizeof head)) _exit(0);
    if (memcmp(head.magic, MAGIC, sizeof head.magic) != 0) {
        refuse("what arrived is not a frame");
    } else if (head.version != PROTOCOL_VERSION) {
        refuse("the agent speaks version %d of the protocol, not %d", PROTOCOL_VERSION, head.version);
    } else if (head.size > LARGEST_PAYLOAD || !(payload = malloc((size_t)head.size + 1))) {
        refuse("a frame of %llu bytes is too large", (unsigned long long)head.size);
    } else {
        *incoming = (request){.kind = head.kind, .payload = payload, .rest = {payload, (size_t)head.size}};
        if (receive_exactly(payload, (size_t)head.size)) return;
        refuse("the input ends within a frame");
    }
    _exit(2);
}

/* Zeroed memory that lasts as long as the request. */
void *request_allocate(request *incoming, size_t count, size_t size) {
    if (count > (size_t)LARGEST_BUFFER / size) require_memory(NULL);
    union allocation *block = require_memory(calloc(1, sizeof *block + count * size));
    block->next = incoming->allocations;
    incoming->allocations = block;
    return block + 1;
}

/* The same, once in a request, for a child to report through. Without memory, refuses the request and returns NULL. */
void *request_share(request *incoming, size_t size, const char *purpose) {
    if (!buffer_create_shared(&incoming->shared, size)) refuse("there is no memory %s", purpose);
    return incoming->shared.data;
}

/* Refuses a request that was malformed or has bytes left over. */
bool request_complete(const request *incoming) {
    if (!incoming->malformed && incoming->rest.size == 0) return true;
    refuse("malformed request, at byte %zu", (size_t)(incoming->rest.data - incoming->payload));
    return false;
}

void request_release(request *incoming) {
    while (incoming->allocations) {
        union allocation *block = incoming->allocations;
        incoming->allocations = block->next;
        free(block);
    }
    buffer_release(&incoming->shared);
    free(incoming->payload);
}

static span take(request *incoming, size_t size) {
    if (size > incoming->rest.size) incoming->malformed = true;
    span taken = {incoming->rest.data, incoming->malformed ? 0 : size};
    incoming->rest.data += taken.size;
    incoming->rest.size -= taken.size;
    return taken;
}

int64_t read_integer(request *incoming, int64_t lowest, int64_t highest) {
    int64_t value = 0;
    span bytes = take(incoming, sizeof value);
    memcpy(&value, bytes.data, bytes.size);
    if (value < lowest || value > highest) incoming->malformed = true;
    return incoming->malformed ? 0 : value;
}

/* The length of a list. Its items take 8 bytes at least, which bounds what a false length can allocate. */
size_t read_count(request *incoming) { return (size_t)read_integer(incoming, 0, (int64_t)(incoming->rest.size / 8)); }

double read_real(request *incoming, double lowest) {
    double value = 0;
    span bytes = take(incoming, sizeof value);
    memcpy(&value, bytes.data, bytes.size);
    if (!(value >= lowest)) incoming->malformed = true;
    return incoming->malformed ? 0 : value;
}

span read_bytes(request *incoming) {
    return take(incoming, (size_t)read_integer(incoming, 0, (int64_t)incoming->rest.size));
}

const char *read_text(request *incoming) {
    span bytes = read_bytes(incoming);
    if (memchr(bytes.data, 0, bytes.size)) incoming->malformed = true;
    return memcpy(request_allocate(incoming, bytes.size + 1, 1), bytes.data, bytes.size);
}

static void append(const void *data, size_t size) {
    if (outgoing.size + size > outgoing.capacity) {
        outgoing.capacity = 2 * (outgoing.size + size);
        outgoing.data = require_memory(realloc(outgoing.data, outgoing.capacity));
    }
    memcpy(outgoing.data + outgoing.size, data, size);
    outgoing.size += size;
}

void write_integer(int64_t value) { append(&value, sizeof value); }

void write_real(double value) { append(&value, sizeof value); }

void write_reals(const double *values, size_t count) {
    write_integer((int64_t)count);
    for (size_t index = 0; index < count; index++) write_real(values[index]);
}

void write_bytes(span bytes) {
    write_integer((int64_t)bytes.size);
    append(bytes.data, bytes.size);
}

void write_text(const char *text) { write_bytes((span){(const uint8_t *)text, strlen(text)}); }

/* Sends what has been written since the last frame. */
void send_frame(enum frame_kind kind) {
    header head = {.version = PROTOCOL_VERSION, .kind = (uint16_t)kind, .size = outgoing.size};
    memcpy(head.magic, MAGIC, sizeof head.magic);
    if (!system_write_all(output, &head, sizeof head)) _exit(1);
    if (!system_write_all(output, outgoing.data, outgoing.size)) _exit(1);
    outgoing.size = 0;
}

void refuse(const char *format, ...) {
    char message[MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    outgoing.size = 0;
    write_text(message);
    send_frame(FRAME_REFUSAL);
}

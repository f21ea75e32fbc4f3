// Random I/O through the C interface, on registered memory. Prints how many requests ended.
// Takes the namespace, the host, read or write, the size, the depth and the seconds.

#define _POSIX_C_SOURCE 200809L
#include <farblock.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static farblock_queue *queue;
static bool writes;
static uint64_t bytes, blocks, state = 1;

static int check(int result, const char *message) {
    if (result < 0) {
        fprintf(stderr, "%s\n", message ? message : farblock_error_message());
        exit(1);
    }
    return result;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void submit(char *buffer) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    uint64_t offset = ((state >> 32) * blocks >> 32) * bytes;
    check(writes ? farblock_queue_write(queue, offset, buffer, bytes, 0, buffer)
                 : farblock_queue_read(queue, offset, buffer, bytes, buffer),
          NULL);
}

int main(int argc, char **argv) {
    if (argc != 7) return 2;
    char host[300];
    snprintf(host, sizeof host, "host_nqn=%s", argv[2]);
    writes = strcmp(argv[3], "write") == 0;
    bytes = strtoull(argv[4], NULL, 10);
    int depth = atoi(argv[5]);

    farblock_disk *disk;
    farblock_info info;
    check(farblock_connect(argv[1], (const char *[]){host, "queues=1", NULL}, &disk), NULL);
    check(farblock_get_info(disk, &info), NULL);
    blocks = info.size_bytes / bytes;
    char *memory = aligned_alloc(4096, bytes * depth);
    farblock_completion *ended = calloc(depth, sizeof *ended);
    memset(memory, 1, bytes * depth);
    check(farblock_register(disk, memory, bytes * depth, 0), NULL);
    check(farblock_queue_open(disk, &queue), NULL);

    for (int i = 0; i < depth; i++) submit(memory + i * bytes);
    uint64_t done = 0;
    double until = now() + atof(argv[6]);
    for (int count; (count = check(farblock_queue_wait(queue, ended, 1, depth, -1), NULL));) {
        bool goes_on = now() < until;
        for (int i = 0; i < count; i++) {
            check(ended[i].result, ended[i].message);
            if (goes_on) submit(ended[i].user_data);
        }
        done += count;
    }
    printf("%llu\n", (unsigned long long)done);
    check(farblock_queue_close(queue), NULL);
    return check(farblock_close(disk), NULL);
}

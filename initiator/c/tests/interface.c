// One case of the C interface, on a namespace of 8 MiB in blocks of 4 KiB.
// Takes the case, the namespace, and the file that is served. tests/host/c.rs runs each.

#define _GNU_SOURCE
#include <errno.h>
#include <farblock.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BLOCK = 4096, SIZE = 8 << 20 };

static const char *location, *served;
static const char *options[] = {"host_nqn=nqn.2026-12.org.example:host", "queues=2", "keep_alive=120",
                                "only_writer=true", NULL};

#define REQUIRE(claim)                                                                         \
    do {                                                                                       \
        if (!(claim)) {                                                                        \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #claim, farblock_error_message()); \
            _exit(1);                                                                          \
        }                                                                                      \
    } while (0)
#define OK(call) REQUIRE((call) == 0)
#define FAILS(call, code, words) \
    REQUIRE((call) == FARBLOCK_ERROR_##code && strstr(farblock_error_message(), words))

static farblock_disk *connect_disk(void) {
    farblock_disk *disk;
    OK(farblock_connect(location, options, &disk));
    return disk;
}

static farblock_queue *open_queue(farblock_disk *disk) {
    farblock_queue *queue;
    OK(farblock_queue_open(disk, &queue));
    return queue;
}

static char *noise(unsigned seed, size_t bytes) {
    char *data = malloc(bytes);
    for (size_t i = 0; i < bytes; i++) data[i] = (char)((seed = seed * 1103515245 + 12345) >> 16);
    return data;
}

// Whether the target's own file has these bytes.
static bool holds(off_t offset, const char *expected, size_t bytes) {
    char *found = malloc(bytes);
    int file = open(served, O_RDONLY);
    REQUIRE(pread(file, found, bytes, offset) == (ssize_t)bytes);
    bool is_same = memcmp(found, expected, bytes) == 0;
    close(file);
    free(found);
    return is_same;
}

static farblock_completion finish(farblock_queue *queue) {
    farblock_completion completion;
    REQUIRE(farblock_queue_wait(queue, &completion, 1, 1, -1) == 1);
    return completion;
}

static void round_trip(farblock_disk *disk, bool is_registered) {
    char *data = noise(is_registered, SIZE), *back = calloc(1, SIZE);
    if (is_registered) {
        OK(farblock_register(disk, data, SIZE, FARBLOCK_READ_ONLY));
        OK(farblock_register(disk, back, SIZE, 0));
    }
    struct iovec odd[] = {{data, 7}, {NULL, 0}, {data + 7, 3 * BLOCK}, {data + 7 + 3 * BLOCK, 2 << 20}};
    size_t total = 7 + 3 * BLOCK + (2 << 20);
    OK(farblock_writev(disk, 100, odd, 4, FARBLOCK_DURABLE));
    OK(farblock_read(disk, 100, back, total));
    REQUIRE(holds(100, data, total) && memcmp(back, data, total) == 0);

    farblock_queue *queue = open_queue(disk);
    struct iovec swapped[] = {{data + BLOCK, SIZE - BLOCK}, {data, BLOCK}};
    OK(farblock_queue_writev(queue, 0, swapped, 2, 0, data));
    farblock_completion done = finish(queue);
    REQUIRE(done.result == 0 && done.user_data == data && done.message == NULL);
    REQUIRE(holds(0, data + BLOCK, SIZE - BLOCK) && holds(SIZE - BLOCK, data, BLOCK));
    for (size_t at = 0; at < SIZE; at += BLOCK)
        OK(farblock_queue_read(queue, (at + SIZE - BLOCK) % SIZE, back + at, BLOCK, NULL));
    static farblock_completion all[SIZE / BLOCK + 1];
    REQUIRE(farblock_queue_wait(queue, all, SIZE / BLOCK + 1, SIZE / BLOCK + 1, -1) == SIZE / BLOCK);
    REQUIRE(memcmp(back, data, SIZE) == 0);

    // Memory that is registered read-only can still be filled, by way of a copy.
    OK(farblock_queue_write_zeroes(queue, 0, BLOCK, 0, NULL));
    OK(finish(queue).result);
    OK(farblock_queue_read(queue, 0, data, BLOCK, NULL));
    OK(finish(queue).result);
    REQUIRE(data[0] == 0 && memcmp(data, data + 1, BLOCK - 1) == 0);
    OK(farblock_queue_flush(queue, NULL));
    OK(finish(queue).result);
    OK(farblock_queue_close(queue));
    if (is_registered) {
        OK(farblock_unregister(disk, data));
        OK(farblock_unregister(disk, back));
    }
    free(data);
    free(back);
}

static void transfers(farblock_disk *disk) {
    farblock_info info;
    OK(farblock_get_info(disk, &info));
    REQUIRE(info.size_bytes == SIZE && info.block_size == BLOCK && sizeof info == 128);
    round_trip(disk, false);
    round_trip(disk, true);
    char zeroes[BLOCK] = {0}, ones[BLOCK];
    memset(ones, 1, BLOCK);
    OK(farblock_write_zeroes(disk, BLOCK, BLOCK, FARBLOCK_NO_DEALLOCATE));
    REQUIRE(holds(BLOCK, zeroes, BLOCK));
    if (info.max_compare_and_write_bytes > 0) {
        OK(farblock_compare_and_write(disk, BLOCK, zeroes, ones, BLOCK));
        FAILS(farblock_compare_and_write(disk, BLOCK, zeroes, zeroes, BLOCK), MISCOMPARE, "other data");
        REQUIRE(holds(BLOCK, ones, BLOCK));
    }
    OK(farblock_discard(disk, 0, SIZE));
    OK(farblock_flush(disk));
}

static void *use_from_another_thread(void *queue) {
    FAILS(farblock_queue_flush(queue, NULL), INVALID_ARGUMENT, "another thread");
    FAILS(farblock_queue_close(queue), INVALID_ARGUMENT, "another thread");
    return NULL;
}

static void mistakes(farblock_disk *disk) {
    farblock_disk *none = disk;
    char block[BLOCK];
    FAILS(farblock_connect("node1/db", NULL, &none), INVALID_ARGUMENT, "rdma://");
    REQUIRE(none == NULL);
    FAILS(farblock_connect(location, (const char *[]){"depht=1", NULL}, &none), INVALID_ARGUMENT, "depht");
    FAILS(farblock_connect(location, (const char *[]){"depth", NULL}, &none), INVALID_ARGUMENT, "name=value");
    FAILS(farblock_read(NULL, 0, block, 1), INVALID_ARGUMENT, "disk is NULL");
    FAILS(farblock_read(disk, 0, NULL, 1), INVALID_ARGUMENT, "buffer is NULL");
    FAILS(farblock_read(disk, 0, block, (size_t)-1), INVALID_ARGUMENT, "no buffer has");
    FAILS(farblock_readv(disk, 0, NULL, 1025), INVALID_ARGUMENT, "1024");
    FAILS(farblock_write(disk, 0, block, 1, 64), INVALID_ARGUMENT, "flags");
    FAILS(farblock_write(disk, SIZE, block, 1, 0), OUT_OF_RANGE, "pass the end");
    FAILS(farblock_unregister(disk, block), INVALID_ARGUMENT, "no region");
    OK(farblock_register(disk, block, BLOCK, 0));
    FAILS(farblock_register(disk, block + 1, 1, 0), UNSUPPORTED, "already");
    OK(farblock_unregister(disk, block));
    REQUIRE(farblock_errno(FARBLOCK_ERROR_DEADLINE) == ETIMEDOUT && farblock_errno(0) == 0);
    REQUIRE(strcmp(farblock_strerror(FARBLOCK_ERROR_UNALIGNED), "not whole blocks") == 0);

    farblock_queue *queue = open_queue(disk);
    farblock_completion done;
    REQUIRE(farblock_queue_wait(queue, &done, 1, 1, -1) == 0);
    FAILS(farblock_queue_wait(queue, &done, 2, 1, -1), INVALID_ARGUMENT, "min");
    OK(farblock_queue_read(queue, 0, block, 100, block));
    done = finish(queue);
    REQUIRE(done.result == FARBLOCK_ERROR_UNALIGNED && strstr(done.message, "multiples of 4096"));
    pthread_t other;
    OK(pthread_create(&other, NULL, use_from_another_thread, queue));
    OK(pthread_join(other, NULL));
    FAILS(farblock_close(disk), INVALID_ARGUMENT, "open queue");
    OK(farblock_queue_close(queue));
}

static void descriptor(farblock_disk *disk) {
    farblock_queue *queue = open_queue(disk);
    struct pollfd watched = {.fd = farblock_queue_fd(queue), .events = POLLIN};
    char *data = noise(3, SIZE);
    for (size_t at = 0; at < SIZE; at += SIZE / 64) {
        farblock_completion done;
        OK(farblock_queue_write(queue, at, data + at, SIZE / 64, 0, NULL));
        do {
            OK(farblock_queue_arm(queue));
            REQUIRE(poll(&watched, 1, -1) == 1);
        } while (farblock_queue_wait(queue, &done, 0, 1, 0) == 0);
        OK(done.result);
    }
    REQUIRE(holds(0, data, SIZE));
    OK(farblock_queue_close(queue));
    free(data);
}

// A child and a grandchild each find their parent's handles dead, and make their own.
static void fork_twice(farblock_disk *disk, unsigned generation) {
    char *data = noise(generation, BLOCK);
    farblock_queue *queue = open_queue(disk);
    OK(farblock_register(disk, data, BLOCK, 0));
    OK(farblock_write(disk, 0, data, BLOCK, 0));
    OK(farblock_queue_flush(queue, NULL));
    pid_t child = generation < 2 ? fork() : -1;
    if (child == 0) {
        farblock_completion done;
        FAILS(farblock_read(disk, 0, data, BLOCK), FORKED, "Connect again");
        FAILS(farblock_queue_wait(queue, &done, 1, 1, -1), FORKED, "Connect again");
        OK(farblock_queue_close(queue));
        OK(farblock_close(disk));
        disk = connect_disk();
        fork_twice(disk, generation + 1);
        OK(farblock_close(disk));
        _exit(0);
    }
    int status = 0;
    REQUIRE(generation == 2 || (waitpid(child, &status, 0) == child && status == 0));
    OK(finish(queue).result);
    OK(farblock_write(disk, 0, data, BLOCK, 0));
    REQUIRE(holds(0, data, BLOCK));
    OK(farblock_queue_close(queue));
    OK(farblock_unregister(disk, data));
    free(data);
}

static void forks(farblock_disk *disk) { fork_twice(disk, 0); }

// Takes away the process's io_uring instances: the last `count` that it has made.
static void break_rings(int count) {
    int null = open("/dev/null", O_RDONLY);
    for (int fd = 1023; fd > 2 && count > 0; fd--) {
        char path[64], name[64] = {0};
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        if (readlink(path, name, sizeof name - 1) > 0 && strstr(name, "io_uring") && count--)
            REQUIRE(dup2(null, fd) == fd);
    }
    REQUIRE(count == 0);
    close(null);
}

static void after_a_panic(farblock_disk *disk) {
    char block[BLOCK];
    FAILS(farblock_read(disk, 0, block, BLOCK), PANICKED, "bug");
    farblock_disk *fresh = connect_disk();
    OK(farblock_read(fresh, 0, block, BLOCK));
    OK(farblock_close(fresh));
}

static void panic_in_a_queue(farblock_disk *disk) {
    char block[BLOCK];
    farblock_completion done;
    farblock_queue *queue = open_queue(disk);
    OK(farblock_queue_read(queue, 0, block, BLOCK, NULL));
    break_rings(1);
    FAILS(farblock_queue_wait(queue, &done, 1, 1, -1), PANICKED, "bug");
    FAILS(farblock_queue_flush(queue, NULL), PANICKED, "bug");
    OK(farblock_queue_close(queue));
    after_a_panic(disk);
}

static void panic_in_every_thread(farblock_disk *disk) {
    char block[BLOCK];
    OK(farblock_read(disk, 0, block, BLOCK));
    break_rings(3);
    while (farblock_read(disk, 0, block, BLOCK) == 0) usleep(1000);
    after_a_panic(disk);
}

// The stand-in card takes any file for a dma-buf. This process never maps it.
static void dma_buf(farblock_disk *disk) {
    char *data = noise(4, 2 * BLOCK), *start, back[2 * BLOCK];
    int fd = memfd_create("device", 0);
    REQUIRE(pwrite(fd, data, 2 * BLOCK, 512) == 2 * BLOCK);
    OK(ftruncate(fd, 512 + 4 * BLOCK));
    OK(farblock_register_dma_buf(disk, fd, 512, 4 * BLOCK, (void **)&start));
    OK(farblock_write(disk, 0, start, BLOCK, 0));
    FAILS(farblock_write(disk, 1, start, BLOCK, 0), UNALIGNED, "whole blocks");
    farblock_queue *queue = open_queue(disk);
    OK(farblock_queue_write(queue, BLOCK, start + BLOCK, BLOCK, 0, NULL));
    OK(finish(queue).result);
    OK(farblock_queue_read(queue, 0, start + 2 * BLOCK, 2 * BLOCK, NULL));
    OK(finish(queue).result);
    REQUIRE(pread(fd, back, 2 * BLOCK, 512 + 2 * BLOCK) == 2 * BLOCK);
    REQUIRE(holds(0, data, 2 * BLOCK) && memcmp(back, data, 2 * BLOCK) == 0);
    FAILS(farblock_read(disk, 0, start + 3 * BLOCK, 2 * BLOCK), UNSUPPORTED, "ends before");
    OK(farblock_queue_close(queue));
    OK(farblock_unregister(disk, start));
    free(data);
}

static void no_dma_buf(farblock_disk *disk) {
    void *start;
    int fd = memfd_create("device", 0);
    const char *reason = strncmp(location, "tcp", 3) == 0 ? "TCP cannot" : "takes no dma-buf";
    FAILS(farblock_register_dma_buf(disk, fd, 0, BLOCK, &start), UNSUPPORTED, reason);
}

#define CASE(name) {#name, name}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(farblock_disk *);
    } cases[] = {CASE(transfers), CASE(mistakes), CASE(descriptor), CASE(forks), CASE(panic_in_a_queue),
                 CASE(panic_in_every_thread), CASE(dma_buf), CASE(no_dma_buf)};
    REQUIRE(argc == 4);
    location = argv[2];
    served = argv[3];
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (strcmp(cases[i].name, argv[1]) == 0) {
            farblock_disk *disk = connect_disk();
            cases[i].run(disk);
            return farblock_close(disk);
        }
    }
    return 2;
}

// Copies one namespace to another through registered memory, with many requests in flight.
//
//     cc copy.c $(pkg-config --cflags --libs farblock) -o copy
//     ./copy rdma://node1/nqn.2026-12.org.example:db/1 rdma://node2/nqn.2026-12.org.example:db/1

#include <farblock.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEPTH = 16, CHUNK = 256 << 10 };

static int check(int result) {
    if (result < 0) {
        fprintf(stderr, "copy: %s\n", farblock_error_message());
        exit(1);
    }
    return result;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: copy SOURCE DESTINATION\n");
        return 2;
    }
    static char memory[DEPTH * CHUNK];
    farblock_disk *from, *to;
    farblock_queue *queue;
    farblock_info info;
    check(farblock_connect(argv[1], NULL, &from));
    check(farblock_connect(argv[2], (const char *[]){"deadline=30s", NULL}, &to));
    check(farblock_get_info(from, &info));
    check(farblock_register(from, memory, sizeof memory, 0));
    check(farblock_register(to, memory, sizeof memory, FARBLOCK_READ_ONLY));
    check(farblock_queue_open(from, &queue));

    for (uint64_t offset = 0; offset < info.size_bytes;) {
        size_t filled = 0;
        int count = 0;
        for (; count < DEPTH && offset + filled < info.size_bytes; count++) {
            uint64_t left = info.size_bytes - offset - filled;
            size_t bytes = left < CHUNK ? left : CHUNK;
            check(farblock_queue_read(queue, offset + filled, memory + filled, bytes, NULL));
            filled += bytes;
        }
        farblock_completion reads[DEPTH];
        check(farblock_queue_wait(queue, reads, count, DEPTH, -1));
        for (int i = 0; i < count; i++) {
            if (reads[i].result < 0) {
                fprintf(stderr, "copy: %s\n", reads[i].message);
                return 1;
            }
        }
        check(farblock_write(to, offset, memory, filled, 0));
        offset += filled;
    }
    check(farblock_flush(to));
    check(farblock_queue_close(queue));
    check(farblock_close(from));
    return check(farblock_close(to));
}

// libfarblock: NVMe over Fabrics namespaces, over RDMA and TCP. See docs/reference/c.md.
//
// A call that returns int gives 0 or more on success, and otherwise a farblock_error.
// Offsets and lengths are in bytes. Pointers must be valid for the lengths that go with them.

#ifndef FARBLOCK_H
#define FARBLOCK_H

// Generated from the library's source by `make header`.

#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

// For a write: end only once the data is on stable media (FUA).
#define FARBLOCK_DURABLE 1

// For a registration: the memory is only ever written to the disk, so the target cannot change it.
#define FARBLOCK_READ_ONLY 2

// For writing zeroes: keep the blocks' space allocated.
#define FARBLOCK_NO_DEALLOCATE 4

// Why a call has failed. The numbers never change, and later versions may add more.
enum farblock_error
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    // An argument or an option is wrong.
    FARBLOCK_ERROR_INVALID_ARGUMENT = -1,
    // The subsystem or the namespace does not exist.
    FARBLOCK_ERROR_NOT_FOUND = -2,
    // No connection could be made.
    FARBLOCK_ERROR_UNREACHABLE = -3,
    // The target does not let this host in.
    FARBLOCK_ERROR_ACCESS_DENIED = -4,
    // The range passes the end of the namespace.
    FARBLOCK_ERROR_OUT_OF_RANGE = -5,
    // The request must be whole blocks.
    FARBLOCK_ERROR_UNALIGNED = -6,
    // The namespace is read-only.
    FARBLOCK_ERROR_READ_ONLY = -7,
    // The target, the transport or the card cannot do that.
    FARBLOCK_ERROR_UNSUPPORTED = -8,
    // The queue holds as many requests as it can.
    FARBLOCK_ERROR_QUEUE_FULL = -9,
    // The target failed the command, or broke the protocol.
    FARBLOCK_ERROR_TARGET = -10,
    // The target is out of space.
    FARBLOCK_ERROR_NO_SPACE = -11,
    // Another host's reservation forbids it.
    FARBLOCK_ERROR_RESERVATION_CONFLICT = -12,
    // The blocks held other data, so nothing was written.
    FARBLOCK_ERROR_MISCOMPARE = -13,
    // The command may or may not have been carried out.
    FARBLOCK_ERROR_OUTCOME_UNKNOWN = -14,
    // Writes that were acknowledged may be lost.
    FARBLOCK_ERROR_WRITES_LOST = -15,
    // No path worked before the deadline.
    FARBLOCK_ERROR_DEADLINE = -16,
    // The connection has been closed.
    FARBLOCK_ERROR_CLOSED = -17,
    // The handle belongs to the process that forked this one.
    FARBLOCK_ERROR_FORKED = -18,
    // Something failed on this machine.
    FARBLOCK_ERROR_SYSTEM = -19,
    // A bug in Farblock has closed the connection.
    FARBLOCK_ERROR_PANICKED = -20,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum farblock_error farblock_error;
#else
typedef int32_t farblock_error;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// A connection to one namespace. Any number of threads may use it at once.
typedef struct farblock_disk farblock_disk;

// One thread's way to a disk. Only the thread that opened it may use it, and must close it
// before it ends.
//
// Requests are whole blocks, and take effect in any order. A call that queues one returns 0, and
// then exactly one completion follows, even if the range is invalid or the queue is full. A call
// that fails queues nothing. Until the completion, the request's memory is the library's. After
// FARBLOCK_ERROR_PANICKED from any call on the queue, no completion follows and nothing touches
// any request's memory.
typedef struct farblock_queue farblock_queue;

// What a namespace is like.
typedef struct farblock_info {
    // Its size.
    uint64_t size_bytes;
    // Requests on a queue are whole blocks of this size.
    uint32_t block_size;
    // The smallest write that the medium takes without reading first.
    uint32_t physical_block_size;
    // The most data in one command. Larger requests are split.
    uint32_t max_transfer_bytes;
    // The most that one compare-and-write covers, or 0 if the target has none.
    uint32_t max_compare_and_write_bytes;
    // Its ID within its subsystem.
    uint32_t nsid;
    // 1 if writes are refused.
    uint8_t read_only;
    // 1 if the target reports a volatile cache.
    uint8_t write_cache;
    // 1 if the target takes discards.
    uint8_t can_discard;
    // 1 if a queue can write zeroes.
    uint8_t can_write_zeroes;
    // Its UUID, or zeroes.
    uint8_t uuid[16];
    // Zeroes, in the place of later fields.
    uint64_t reserved[10];
} farblock_info;

// A request that has ended. Nothing touches its memory any more.
typedef struct farblock_completion {
    // What it was queued with.
    void *user_data;
    // NULL, or why it failed. It is valid until the next farblock_queue_wait.
    const char *message;
    // 0 or a farblock_error.
    int result;
} farblock_completion;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Connects to a namespace, such as "rdma://node1/nqn.2026-12.org.example:db/1".
//
// `options` is NULL, or a list of "name=value" that ends in NULL. Each "path=LOCATION" adds a path
// to the same namespace. On failure, `*disk` is NULL.
int farblock_connect(const char *location, const char *const *options, struct farblock_disk **disk);

// Disconnects within a second, unregisters all memory, and frees the handle. NULL is ignored.
//
// No other call on it may be under way. It fails, and does nothing, while it has an open queue. In
// a forked child it only frees the handle.
int farblock_close(struct farblock_disk *disk);

// Describes the namespace as it is now.
int farblock_get_info(const struct farblock_disk *disk, struct farblock_info *info);

// Lets RDMA move the data of this memory with no copy, in blocking calls and on every queue.
//
// This opens the memory to the target, which can read and write all of it at any time. It is pinned,
// and must stay mapped, until it is unregistered. Regions may not overlap. `flags` is 0 or
// FARBLOCK_READ_ONLY.
int farblock_register(const struct farblock_disk *disk,
                      void *start,
                      size_t bytes,
                      uint32_t flags);

// Registers `bytes` of a dma-buf from `offset` on, and gives an address that stands for them.
//
// Pass that address, or one within the region, to this disk's reads and writes of whole blocks. The
// processor must never follow it. The descriptor may be closed. Every path must be RDMA.
int farblock_register_dma_buf(const struct farblock_disk *disk,
                              int fd,
                              uint64_t offset,
                              size_t bytes,
                              void **start);

// Closes the region that begins at `start` to the target. No request on it may be under way.
//
// It works after FARBLOCK_ERROR_PANICKED too.
int farblock_unregister(const struct farblock_disk *disk, void *start);

// The cause of the calling thread's last failed call, and its remedy. It is valid until the next.
const char *farblock_error_message(void);

// A few constant words for an error code.
const char *farblock_strerror(int code);

// The errno that comes closest to an error code, or 0 for a success.
int farblock_errno(int code);

// Fills all of `buffer`. Once a blocking call has returned, nothing touches its memory.
int farblock_read(const struct farblock_disk *disk, uint64_t offset, void *buffer, size_t bytes);

// Fills up to 1024 buffers of any sizes, one after the other.
int farblock_readv(const struct farblock_disk *disk,
                   uint64_t offset,
                   const struct iovec *iov,
                   int count);

// Writes all of `buffer`. `flags` is 0 or FARBLOCK_DURABLE.
int farblock_write(const struct farblock_disk *disk,
                   uint64_t offset,
                   const void *buffer,
                   size_t bytes,
                   uint32_t flags);

// Writes up to 1024 buffers of any sizes, one after the other.
int farblock_writev(const struct farblock_disk *disk,
                    uint64_t offset,
                    const struct iovec *iov,
                    int count,
                    uint32_t flags);

// Puts every write that has ended on stable media, those of the disk's queues too.
int farblock_flush(const struct farblock_disk *disk);

// Tells the target that the whole blocks within a range are unused. They may then hold anything.
int farblock_discard(const struct farblock_disk *disk, uint64_t offset, uint64_t bytes);

// Makes a range read as zeroes. `flags` is 0 or FARBLOCK_NO_DEALLOCATE.
int farblock_write_zeroes(const struct farblock_disk *disk,
                          uint64_t offset,
                          uint64_t bytes,
                          uint32_t flags);

// Writes `data` only if the blocks hold `expected`, with no other host's write in between. Both are
// whole blocks of ordinary memory.
int farblock_compare_and_write(const struct farblock_disk *disk,
                               uint64_t offset,
                               const void *expected,
                               const void *data,
                               size_t bytes);

// Opens a queue for the calling thread. It holds 4096 requests, and any more complete with
// FARBLOCK_ERROR_QUEUE_FULL. On failure, `*queue` is NULL.
int farblock_queue_open(const struct farblock_disk *disk, struct farblock_queue **queue);

// Frees a queue, once nothing can touch the memory of its requests. NULL is ignored.
//
// A write that has not ended may or may not land, but never on top of a later one.
int farblock_queue_close(struct farblock_queue *queue);

// Queues a read.
int farblock_queue_read(struct farblock_queue *queue,
                        uint64_t offset,
                        void *buffer,
                        size_t bytes,
                        void *user_data);

// Queues a read into up to 1024 buffers, each of whole blocks. The list itself is copied.
int farblock_queue_readv(struct farblock_queue *queue,
                         uint64_t offset,
                         const struct iovec *iov,
                         int count,
                         void *user_data);

// Queues a write. `flags` is 0 or FARBLOCK_DURABLE.
int farblock_queue_write(struct farblock_queue *queue,
                         uint64_t offset,
                         const void *buffer,
                         size_t bytes,
                         uint32_t flags,
                         void *user_data);

// Queues a write of up to 1024 buffers, each of whole blocks. The list itself is copied.
int farblock_queue_writev(struct farblock_queue *queue,
                          uint64_t offset,
                          const struct iovec *iov,
                          int count,
                          uint32_t flags,
                          void *user_data);

// Queues a flush of every write that has ended.
int farblock_queue_flush(struct farblock_queue *queue, void *user_data);

// Queues a discard.
int farblock_queue_discard(struct farblock_queue *queue,
                           uint64_t offset,
                           uint64_t bytes,
                           void *user_data);

// Queues a write of zeroes. `flags` is 0 or FARBLOCK_NO_DEALLOCATE.
int farblock_queue_write_zeroes(struct farblock_queue *queue,
                                uint64_t offset,
                                uint64_t bytes,
                                uint32_t flags,
                                void *user_data);

// Sends what has been queued, and takes up to `max` completions. It returns how many.
//
// It waits until it has `min`, or until `timeout_ns` has passed unless that is negative. It never
// waits for more requests than are outstanding, and with a `min` of 0 it never waits.
int farblock_queue_wait(struct farblock_queue *queue,
                        struct farblock_completion *completions,
                        int min,
                        int max,
                        int64_t timeout_ns);

// Returns a descriptor for epoll, poll or another ring. The queue owns it. Never read from it.
int farblock_queue_fd(struct farblock_queue *queue);

// Sends what has been queued, and has the descriptor become readable when the queue next needs a
// farblock_queue_wait. Call it last before each wait for the descriptor, which needs no timeout.
int farblock_queue_arm(struct farblock_queue *queue);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FARBLOCK_H */

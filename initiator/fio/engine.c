// An external I/O engine for fio, on libfarblock's polled queues. See docs/reference/fio.md.
//
// Each job connects in its own thread or process, and has one queue for each of its files.

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <farblock.h>

#include "fio.h"
#include "optgroup.h"

enum { MAX_OPTIONS = 64, QUEUE_CAPACITY = 4096 };

struct options {
    // fio takes an offset of 0 for none.
    void *padding;
    char *connection;
};

static struct fio_option options[] = {
    {
        .name = "connection",
        .lname = "Farblock's connection options",
        .type = FIO_OPT_STR_STORE,
        .off1 = offsetof(struct options, connection),
        .help = "Options of the C library, as in 'policy=round-robin path=tcp://node2'",
        .category = FIO_OPT_C_ENGINE,
        .group = FIO_OPT_G_INVALID,
    },
    {.name = NULL},
};

struct file {
    farblock_disk *disk;
    farblock_queue *queue;
    unsigned in_flight;
    // What its first read has read into.
    void *block;
};

struct job {
    // Of these, `taken` have come from the queues. fio has been given those before `given`, and
    // asks for the last that it was given from `first` on.
    farblock_completion *completions;
    unsigned first, given, taken;
    unsigned count;
    struct file files[];
};

// Reports the calling thread's last failure as the job's.
static int fail(struct thread_data *td, const struct fio_file *file, int code) {
    log_err("farblock: %s: %s\n", file->file_name, farblock_error_message());
    td_verror(td, farblock_errno(code), "farblock");
    return 1;
}

static int connect_to(struct thread_data *td, const struct fio_file *file, farblock_disk **disk) {
    if (!strstr(file->file_name, "://")) {
        log_err("farblock: %s is no location. Write its colons as in 'tcp\\://node1'\n",
                file->file_name);
        td_verror(td, EINVAL, "farblock");
        return 1;
    }
    const struct options *given = td->eo;
    char depth[32], *words = strdup(given->connection ? given->connection : ""), *rest;
    snprintf(depth, sizeof depth, "depth=%u", td->o.iodepth < 128 ? 128 : td->o.iodepth);
    // The job's own come last, and so override these.
    const char *list[MAX_OPTIONS + 1] = {"queues=1", "deadline=30", depth};
    int count = 3;
    char *word = words ? strtok_r(words, " \t", &rest) : NULL;
    for (; word && count < MAX_OPTIONS; word = strtok_r(NULL, " \t", &rest)) {
        list[count++] = word;
    }
    if (!words || word) {
        free(words);
        td_verror(td, E2BIG, "farblock's connection options");
        return 1;
    }
    int code = farblock_connect(file->file_name, list, disk);
    free(words);
    return code < 0 ? fail(td, file, code) : 0;
}

// This may run before fio forks the job, so it keeps no connection.
static int get_file_size(struct thread_data *td, struct fio_file *file) {
    farblock_disk *disk;
    farblock_info info;
    if (fio_file_size_known(file)) {
        return 0;
    }
    if (connect_to(td, file, &disk)) {
        return 1;
    }
    int code = farblock_get_info(disk, &info);
    int failed = code < 0 && fail(td, file, code);
    farblock_close(disk);
    if (!failed) {
        file->real_file_size = info.size_bytes;
        file->filetype = FIO_TYPE_BLOCK;
        fio_file_set_size_known(file);
    }
    return failed;
}

// Connects, once fio has its buffers. Registering them spares RDMA a copy.
static int post_init(struct thread_data *td) {
    struct job *job = calloc(1, sizeof *job + td->files_index * sizeof *job->files);
    td->io_ops_data = job;
    if (!job || !(job->completions = calloc(td->o.iodepth, sizeof *job->completions))) {
        td_verror(td, ENOMEM, "farblock");
        return 1;
    }
    job->count = td->files_index;
    for (unsigned index = 0; index < job->count; index++) {
        struct file *own = &job->files[index];
        farblock_info info;
        if (connect_to(td, td->files[index], &own->disk)) {
            return 1;
        }
        int code = farblock_get_info(own->disk, &info);
        if (code == 0 && td->orig_buffer && td->orig_buffer_size > 0) {
            code = farblock_register(own->disk, td->orig_buffer, td->orig_buffer_size, 0);
        }
        if (code == 0) {
            code = farblock_queue_open(own->disk, &own->queue);
        }
        // A queue connects on its first use, which must not count as latency. If that read fails,
        // so will the job's own.
        if (code == 0) {
            own->block = malloc(info.block_size);
            code = farblock_queue_read(own->queue, 0, own->block, info.block_size, NULL);
        }
        if (code == 0) {
            code = farblock_queue_wait(own->queue, job->completions, 1, 1, -1);
        }
        if (code < 0) {
            return fail(td, td->files[index], code);
        }
    }
    return 0;
}

static enum fio_q_status queue(struct thread_data *td, struct io_u *io) {
    struct file *file = &((struct job *)td->io_ops_data)->files[io->file->fileno];
    uint32_t flags = td->o.sync_io ? FARBLOCK_DURABLE : 0;
    int code;
    fio_ro_check(td, io);
    if (file->in_flight == QUEUE_CAPACITY) {
        return FIO_Q_BUSY;
    }
    // fio queues the write to the same blocks at once, and a queue keeps no order.
    if (io->ddir == DDIR_TRIM && td_trimwrite(td)) {
        code = farblock_discard(file->disk, io->offset, io->xfer_buflen);
        io->error = code < 0 && fail(td, io->file, code) ? farblock_errno(code) : 0;
        return FIO_Q_COMPLETED;
    }
    if (io->ddir == DDIR_READ) {
        code = farblock_queue_read(file->queue, io->offset, io->xfer_buf, io->xfer_buflen, io);
    } else if (io->ddir == DDIR_WRITE) {
        code = farblock_queue_write(file->queue, io->offset, io->xfer_buf, io->xfer_buflen, flags,
                                    io);
    } else if (io->ddir == DDIR_TRIM) {
        code = farblock_queue_discard(file->queue, io->offset, io->xfer_buflen, io);
    } else if (ddir_sync(io->ddir)) {
        code = farblock_queue_flush(file->queue, io);
    } else {
        io->error = EINVAL;
        return FIO_Q_COMPLETED;
    }
    if (code < 0) {
        fail(td, io->file, code);
        io->error = farblock_errno(code);
        return FIO_Q_COMPLETED;
    }
    file->in_flight++;
    return FIO_Q_QUEUED;
}

// Sends what has been queued, and takes all completions until `taken` is at least `min`. A thread
// can sleep on only one queue, so it polls while several have I/O in flight.
static int take_completions(struct thread_data *td, unsigned min, int64_t timeout_ns) {
    struct job *job = td->io_ops_data;
    unsigned busy;
    do {
        busy = 0;
        for (unsigned index = 0; index < job->count; index++) {
            busy += job->files[index].in_flight > 0;
        }
        for (unsigned index = 0; index < job->count; index++) {
            struct file *file = &job->files[index];
            if (file->in_flight == 0) {
                continue;
            }
            int awaited = busy == 1 && job->taken < min ? min - job->taken : 0;
            int room = td->o.iodepth - job->taken;
            farblock_completion *into = job->completions + job->taken;
            int count = farblock_queue_wait(file->queue, into, awaited, room, timeout_ns);
            if (count < 0) {
                fail(td, td->files[index], count);
                return -farblock_errno(count);
            }
            // A message lasts only until its queue's next wait.
            for (int at = 0; at < count; at++) {
                if (into[at].result < 0) {
                    log_err("farblock: %s: %s\n", td->files[index]->file_name, into[at].message);
                }
            }
            file->in_flight -= count;
            job->taken += count;
        }
    } while (job->taken < min && busy > 0 && timeout_ns < 0);
    return 0;
}

// By default fio asks for one completion at a time, and queues one request in between. Going to the
// queues only when none is left lets those requests go out together.
static int getevents(struct thread_data *td, unsigned min, unsigned max,
                     const struct timespec *limit) {
    struct job *job = td->io_ops_data;
    unsigned left = job->taken - job->given;
    if (left == 0 || left < min) {
        memmove(job->completions, job->completions + job->given, left * sizeof *job->completions);
        job->given = 0;
        job->taken = left;
        int64_t timeout_ns = limit ? limit->tv_sec * 1000000000LL + limit->tv_nsec : -1;
        int code = take_completions(td, min, timeout_ns);
        if (code < 0) {
            return code;
        }
    }
    job->first = job->given;
    job->given = job->taken - job->first < max ? job->taken : job->first + max;
    return job->given - job->first;
}

static struct io_u *event(struct thread_data *td, int index) {
    struct job *job = td->io_ops_data;
    farblock_completion *done = &job->completions[job->first + index];
    struct io_u *io = done->user_data;
    io->error = done->result < 0 ? farblock_errno(done->result) : 0;
    return io;
}

// fio frees its buffers right after it has freed its requests, and no target may reach them then.
static void disconnect(struct thread_data *td, struct io_u *io) {
    struct job *job = td->io_ops_data;
    (void)io;
    for (unsigned index = 0; job && index < job->count; index++) {
        farblock_queue_close(job->files[index].queue);
        farblock_close(job->files[index].disk);
        free(job->files[index].block);
    }
    if (job) {
        free(job->completions);
        free(job);
        td->io_ops_data = NULL;
    }
}

// fio opens, closes and invalidates files between its passes. A connection lasts through those.
static int leave_file(struct thread_data *td, struct fio_file *file) {
    (void)td, (void)file;
    return 0;
}

struct ioengine_ops ioengine = {
    .name = "farblock",
    .version = FIO_IOOPS_VERSION,
    .flags = FIO_DISKLESSIO | FIO_NOEXTEND | FIO_NODISKUTIL | FIO_MEMALIGN | FIO_NO_OFFLOAD |
             FIO_ASYNCIO_SYNC_TRIM,
    .get_file_size = get_file_size,
    .post_init = post_init,
    .queue = queue,
    .getevents = getevents,
    .event = event,
    .io_u_free = disconnect,
    .open_file = leave_file,
    .close_file = leave_file,
    .invalidate = leave_file,
    .unlink_file = leave_file,
    .options = options,
    .option_struct_size = sizeof(struct options),
};

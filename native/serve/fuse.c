/* The mount, on libfuse's own threads. Reads and writes are answered here if they can be. The rest are
 * parked with Python, so that no thread ever waits for a store. Names and attributes are Python's.
 *
 * There is no flush, fsync or getxattr. After one ENOSYS the kernel stops sending them, and still writes
 * dirty pages back first; with getxattr, each write would cost a second request. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "file.h"
#include "libfuse.h"
#include "linger.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

enum { FOREVER_S = 10000000, MOST_BACKGROUND = 65535, SCAN_BYTES = 64 << 10, AHEAD_BYTES = 1 << 20 };

/* One open of a file. */
typedef struct {
    ps_file *file;
    uint64_t inode;
    atomic_size_t users;
    _Atomic uint64_t read_until, decoded_until;
} handle;

typedef struct {
    ps_request request; /* first, so that Python's pointer is also one to the whole */
    lf_request *kernel;
    ps_file *file;
    uint8_t written[];
} pending;

typedef struct {
    size_t size;
    _Alignas(16) uint8_t bytes[];
} buffer;

#define MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
static struct { LF_FUNCTIONS(MEMBER) } fuse;

static ps_fuse_callbacks python;
static lf_session *session;
static char *space_folder;
static pthread_key_t thread_buffer;

static uint8_t *room_for(size_t size) {
    buffer *held = pthread_getspecific(thread_buffer);
    if (!held || held->size < size) {
        free(held);
        if ((held = malloc(sizeof *held + size))) held->size = size;
        pthread_setspecific(thread_buffer, held);
    }
    return held ? held->bytes : NULL;
}

static int attempt(lf_request *kernel, ps_file *file, ps_request *request) {
    if (request->kind == PS_READ && !(request->data = room_for(pages_touched(request->offset, request->size) * PS_PAGE)))
        return ENOMEM;
    int error = ps_file_serve(file, request);
    if (error) return error;
    if (request->kind == PS_READ) fuse.reply_buf(kernel, (char *)request->data + request->offset % PS_PAGE, request->size);
    else if (request->kind == PS_WRITE_ZEROS) fuse.reply_err(kernel, 0);
    else if (request->size) fuse.reply_write(kernel, request->size);
    else fuse.reply_err(kernel, ENOSPC);
    return 0;
}

static void serve(lf_request *kernel, const handle *open, ps_request request) {
    int error = attempt(kernel, open->file, &request);
    if (!error) return;
    size_t written = request.kind == PS_WRITE ? request.size : 0;
    pending *parked;
    /* A write that the kernel will not repeat must reach Python, even if it has to wait for memory. */
    while (!(parked = malloc(sizeof *parked + written))) sched_yield();
    *parked = (pending){request, kernel, open->file};
    if (written) parked->request.data = memcpy(parked->written, request.data, written);
    python.parked(open->inode, &parked->request, error);
}

int ps_fuse_retry(ps_request *request) {
    pending *parked = (pending *)request;
    int error = attempt(parked->kernel, parked->file, request);
    if (!error) free(parked);
    return error;
}

void ps_fuse_fail(ps_request *request, int error) {
    fuse.reply_err(((pending *)request)->kernel, error);
    free(request);
}

static handle *handle_of(const lf_file *info) { return (handle *)(uintptr_t)info->fh; }

static void put_down(handle *open) {
    if (atomic_fetch_sub(&open->users, 1) > 1) return;
    python.closed(open->inode);
    free(open);
}

/* Having answered a sequential reader, decode what comes next while other threads answer it. */
static void decode_ahead(handle *open, uint64_t offset, size_t size) {
    uint64_t end = offset + size, before = atomic_exchange(&open->read_until, end);
    if (size < SCAN_BYTES || !before || offset > before + AHEAD_BYTES || offset + AHEAD_BYTES < before) return;
    uint64_t from = open->decoded_until, start = from >= end && from <= end + 2 * AHEAD_BYTES ? from : end;
    uint64_t stop = start + 2 * size;
    if (start < end + AHEAD_BYTES && atomic_compare_exchange_strong(&open->decoded_until, &from, stop))
        ps_image_read(open->file->image, start / PS_PAGE, 2 * size / PS_PAGE, NULL);
}

static void on_read(lf_request *kernel, uint64_t inode, size_t size, off_t offset, lf_file *info) {
    handle *open = handle_of(info);
    /* The file may be released as soon as the read is answered. */
    open->users++;
    serve(kernel, open, (ps_request){.kind = PS_READ, .offset = (uint64_t)offset, .size = size});
    decode_ahead(open, (uint64_t)offset, size);
    put_down(open);
    if (size <= PS_PAGE) linger(fuse.session_fd(session));
}

static void on_write(lf_request *kernel, uint64_t inode, const char *data, size_t size, off_t offset, lf_file *info) {
    ps_request request = {PS_WRITE, info->writepage, (uint64_t)offset, size, (uint8_t *)data, 0, 0, NULL};
    serve(kernel, handle_of(info), request);
}

static void on_fallocate(lf_request *kernel, uint64_t inode, int mode, off_t offset, off_t size, lf_file *info) {
    handle *open = handle_of(info);
    int action = mode & ~FALLOC_FL_KEEP_SIZE;
    if (action != FALLOC_FL_PUNCH_HOLE && action != FALLOC_FL_ZERO_RANGE) fuse.reply_err(kernel, EOPNOTSUPP);
    else if (action == mode && (uint64_t)offset + (uint64_t)size > open->file->size) fuse.reply_err(kernel, ENOSPC);
    else serve(kernel, open, (ps_request){.kind = PS_WRITE_ZEROS, .offset = (uint64_t)offset, .size = (uint64_t)size});
}

static void on_open(lf_request *kernel, uint64_t inode, lf_file *info) {
    handle *open = calloc(1, sizeof *open);
    int error = open ? python.open(inode, info->flags, &open->file) : ENOMEM;
    if (error) {
        free(open);
        fuse.reply_err(kernel, error);
        return;
    }
    open->inode = inode;
    open->users = 1;
    info->fh = (uintptr_t)open;
    info->keep_cache = 1;
    if (fuse.reply_open(kernel, info)) put_down(open);
}

static void on_release(lf_request *kernel, uint64_t inode, lf_file *info) {
    put_down(handle_of(info));
    fuse.reply_err(kernel, 0);
}

static struct stat stat_of(const ps_attributes *found) {
    /* The time never moves: the kernel drops a file's page cache when it does. */
    struct timespec time = {found->time_ns / 1000000000, found->time_ns % 1000000000};
    return (struct stat){.st_ino = found->inode, .st_mode = found->mode, .st_nlink = 1, .st_uid = found->uid,
                         .st_gid = found->gid, .st_size = (off_t)found->size, .st_blksize = PS_PAGE,
                         .st_blocks = (blkcnt_t)((found->size + 511) / 512), .st_atim = time, .st_mtim = time, .st_ctim = time};
}

static void on_lookup(lf_request *kernel, uint64_t folder, const char *name) {
    ps_attributes found = {0};
    int error = python.lookup(folder, name, &found);
    if (error) fuse.reply_err(kernel, error);
    else fuse.reply_entry(kernel, &(lf_entry){found.inode, 0, stat_of(&found), FOREVER_S, FOREVER_S});
}

static void answer_attributes(lf_request *kernel, uint64_t inode, int fields, ps_attributes attributes) {
    int error = python.attributes(inode, fields, &attributes);
    struct stat status = stat_of(&attributes);
    if (error) fuse.reply_err(kernel, error);
    else fuse.reply_attr(kernel, &status, FOREVER_S);
}

static void on_getattr(lf_request *kernel, uint64_t inode, lf_file *info) {
    answer_attributes(kernel, inode, 0, (ps_attributes){0});
}

static void on_setattr(lf_request *kernel, uint64_t inode, struct stat *wanted, int fields, lf_file *info) {
    ps_attributes attributes = {inode, (uint64_t)wanted->st_size, 0, wanted->st_mode, wanted->st_uid, wanted->st_gid};
    answer_attributes(kernel, inode, fields, attributes);
}

/* Offsets are inode numbers, which are never reused. */
static void on_readdir(lf_request *kernel, uint64_t folder, size_t room, off_t after, lf_file *info) {
    char *entries = (char *)room_for(room), name[PS_NAME];
    ps_attributes found = {.inode = (uint64_t)after};
    size_t used = 0;
    int error = entries ? 0 : ENOMEM;
    while (!error && !(error = python.entry(folder, found.inode, name, &found))) {
        struct stat status = stat_of(&found);
        size_t length = fuse.add_direntry(kernel, entries + used, room - used, name, &status, (off_t)found.inode);
        if (length > room - used) break;
        used += length;
    }
    if (error && error != ENOENT) fuse.reply_err(kernel, error);
    else fuse.reply_buf(kernel, entries, used);
}

static void on_statfs(lf_request *kernel, uint64_t inode) {
    struct statvfs space;
    if (statvfs(space_folder, &space)) fuse.reply_err(kernel, errno);
    else fuse.reply_statfs(kernel, &space);
}

static void on_init(void *context, lf_connection *connection) {
    /* A guest's faults are scattered. Reading around them would blur the working set, and a page that is
       here would wait for a neighbour that is not. A large read() still comes in large requests. */
    connection->max_readahead = PS_PAGE;
    /* Parked requests count too, and those of one VM must not hold up the others. */
    connection->max_background = MOST_BACKGROUND;
    connection->congestion_threshold = MOST_BACKGROUND;
    /* Only writes through the mount change a file, so the kernel need not ask before each read. */
    connection->want &= ~(unsigned)LF_AUTO_INVALIDATE;
    connection->want |= connection->capable & LF_ATOMIC_TRUNCATE;
    python.started();
}

int ps_fuse_load(void) {
    void *library = dlopen("libfuse3.so.3", RTLD_NOW);
    if (!library) library = dlopen("libfuse3.so.4", RTLD_NOW);
#define FIND(result, name, ...) &&(*(void **)&fuse.name = dlsym(library, "fuse_" #name))
    return library LF_FUNCTIONS(FIND);
}

int ps_fuse_mount(const ps_fuse_callbacks *callbacks, const char *at, const char *options, const char *space) {
    static const lf_operations operations = {
        .init = on_init, .lookup = on_lookup, .getattr = on_getattr, .setattr = on_setattr, .open = on_open,
        .read = on_read, .write = on_write, .release = on_release, .readdir = on_readdir, .statfs = on_statfs,
        .fallocate = on_fallocate,
    };
    static lf_arguments arguments;
    char *words[] = {"snapstore", "-o", (char *)options, NULL};
    arguments = (lf_arguments){3, words, 0};
    python = *callbacks;
    return !pthread_key_create(&thread_buffer, free) && (space_folder = strdup(space)) &&
           (session = fuse.session_new(&arguments, &operations, sizeof operations, NULL)) && !fuse.session_mount(session, at);
}

int ps_fuse_run(void) { return fuse.session_loop_mt_31(session, false); }

void ps_fuse_stop(void) { fuse.session_exit(session); }

void ps_fuse_unmount(void) { fuse.session_unmount(session); }

void ps_fuse_forget(const char *name) { fuse.lowlevel_notify_inval_entry(session, LF_ROOT, name, strlen(name)); }

/* Serving images to VMs, through FUSE or userfaultfd. Pages that are on this node are served with no call
   into Python. cffi reads this file without its # lines. */
#pragma once
#include "../read/read.h"

/* touches.c: the pages that a VM asked for, in order */

typedef struct ps_touches ps_touches;
ps_touches *ps_touches_new(void);
void ps_touches_free(ps_touches *touches);
/* Record from now on, up to `most` pages. Returns 0 or PS_NO_MEMORY. */
int ps_touches_start(ps_touches *touches, size_t most);
void ps_touches_add(ps_touches *touches, uint64_t first, size_t count);
/* End the recording, and return its number of pages. */
size_t ps_touches_stop(ps_touches *touches);
/* Move the pages of an ended recording to `out`. */
void ps_touches_take(ps_touches *touches, uint64_t *out);

/* overlay.c: the copy-on-write layers over one image. Layer N is the sparse file STEM.N. */

typedef struct ps_overlay ps_overlay;
typedef struct ps_layer ps_layer;
ps_overlay *ps_overlay_new(const char *stem, uint64_t size);
/* Close the layers' files, which stay on disk. Reads and writes then fail with ESTALE. */
void ps_overlay_close(ps_overlay *overlay);
void ps_overlay_free(ps_overlay *overlay);
/* Set held[i] if a layer has the page first + i, and read those pages unless `out` is NULL.
   Returns 0 or an errno. */
int ps_overlay_read(ps_overlay *overlay, uint64_t first, size_t count, uint8_t *held, uint8_t *out);
/* Write whole pages to the open layer, which is created if there is none. Returns 0 or an errno. */
int ps_overlay_write(ps_overlay *overlay, uint64_t first, size_t count, const uint8_t *pages);
/* Close the open layer to writes and return it; NULL if there is none. The rest is for frozen layers. */
ps_layer *ps_overlay_freeze(ps_overlay *overlay);
uint32_t ps_layer_number(const ps_layer *layer);
int ps_layer_fd(const ps_layer *layer);
/* Write (first page, count) for up to `room` runs of its pages. Returns how many runs it has. */
size_t ps_layer_runs(const ps_layer *layer, uint64_t *runs, size_t room);
/* Free a layer whose pages were copied into the file of the one below it. */
void ps_overlay_fold(ps_overlay *overlay, ps_layer *layer);

/* file.c: reads and writes of bytes, on an image under an optional overlay */

typedef struct ps_file ps_file;
/* Its parts must outlive it. `overlay` is NULL for a file that is only read. */
ps_file *ps_file_new(ps_image *image, uint64_t size, ps_overlay *overlay, ps_touches *touches);
/* Make every later request fail with ESTALE. */
void ps_file_close(ps_file *file);
void ps_file_free(ps_file *file);

enum { PS_READ, PS_WRITE, PS_WRITE_ZEROS };
enum { PS_MISSING = -3 };

typedef struct {
    int kind;
    int writeback; /* of a dirty page, which the kernel will not send again */
    uint64_t offset, size;
    uint8_t *data; /* the bytes to write, or room for every page that a read touches */
    /* The pages of the image that it lacked. To try again, point `supplied` at them. */
    uint64_t first, count;
    const uint8_t *supplied;
} ps_request;

/* Cuts `size` to the file's end. Returns 0, an errno or PS_MISSING, and may then be called again. */
int ps_file_serve(ps_file *file, ps_request *request);

/* fuse.c: one mount for the process */

typedef struct {
    uint64_t inode, size;
    int64_t time_ns;
    uint32_t mode, uid, gid;
} ps_attributes;

enum { PS_SET_MODE = 1, PS_SET_UID = 2, PS_SET_GID = 4, PS_SET_SIZE = 8, PS_NAME = 256 };

/* What the mount leaves to Python. Those that return int return 0 or an errno. */
typedef struct {
    void (*started)(void);
    int (*lookup)(uint64_t folder, const char *name, ps_attributes *found);
    /* Apply the PS_SET_ fields, if any, and then fill in all. */
    int (*attributes)(uint64_t inode, int fields, ps_attributes *attributes);
    /* The entry with the least inode above `after`; ENOENT if there is none. */
    int (*entry)(uint64_t folder, uint64_t after, char *name, ps_attributes *found);
    /* The file must live until `closed` has been called as often as `open` succeeded. */
    int (*open)(uint64_t inode, int flags, ps_file **file);
    void (*closed)(uint64_t inode);
    /* A request that failed with `error` now waits for ps_fuse_retry or ps_fuse_fail. */
    void (*parked)(uint64_t inode, ps_request *request, int error);
} ps_fuse_callbacks;

/* Returns whether the host has libfuse 3. Only then may the others be called. */
int ps_fuse_load(void);
/* `space` is a folder whose free space the mount reports as its own. Returns whether it is mounted. */
int ps_fuse_mount(const ps_fuse_callbacks *callbacks, const char *at, const char *options, const char *space);
/* Serve on libfuse's threads until the mount is removed, or until ps_fuse_stop and a signal to this thread. */
int ps_fuse_run(void);
void ps_fuse_stop(void);
/* No request may be parked any more. */
void ps_fuse_unmount(void);
/* Have the kernel forget a name in the root, and the cached pages under it. */
void ps_fuse_forget(const char *name);
/* As ps_file_serve. After 0 the request has been answered and is gone; otherwise it stays parked. */
int ps_fuse_retry(ps_request *request);
void ps_fuse_fail(ps_request *request, int error);

/* faults.c: the userfaultfd loop of one VM. A "unit" is what a region faults by, 4 KiB or 2 MiB. */

typedef struct {
    uint64_t address, size, offset, unit;
} ps_region;

typedef struct ps_faults ps_faults;

/* The image, the touches and both descriptors must outlive the loop. Regions must be aligned and inside the
   image. For a fault on a unit that is not on this node, the loop writes two uint64_t to the non-blocking
   pipe `wanted`: its first page and its number of pages. Returns NULL and sets errno on failure. */
ps_faults *ps_faults_new(int userfaultfd, int wanted, const ps_region *regions, size_t region_count,
                         ps_image *image, uint64_t pages, ps_touches *touches);
/* Serve until ps_faults_stop or the VM's end (0), or a failure (its errno; EFAULT for a fault in no region). */
int ps_faults_run(ps_faults *vm);
/* The next three are for other threads. The first two copy their arguments, and return 0 or PS_NO_MEMORY. */
/* Answer a unit that was wanted. */
int ps_faults_supply(ps_faults *vm, uint64_t first, const uint8_t *pages, size_t count);
/* Put (first page, count) runs into the VM while no fault waits, as far as they are on this node. */
int ps_faults_place(ps_faults *vm, const uint64_t *runs, size_t run_count);
void ps_faults_stop(ps_faults *vm);
void ps_faults_free(ps_faults *vm);

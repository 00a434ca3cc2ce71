/* The part of libfuse 3's binary interface that the mount uses. The library is found at run time, so that
   building needs no header. tests/serving/test_libfuse.py holds these declarations to the real ones. */
#pragma once
#include <stdint.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/types.h>

_Static_assert(sizeof(off_t) == 8, "libfuse needs 64-bit offsets");

enum { LF_ROOT = 1, LF_ATOMIC_TRUNCATE = 1 << 3, LF_AUTO_INVALIDATE = 1 << 12 };

typedef struct lf_request lf_request;
typedef struct lf_session lf_session;

typedef struct {
    int argc;
    char **argv;
    int allocated;
} lf_arguments;

typedef struct {
    uint64_t ino, generation;
    struct stat attr;
    double attr_timeout, entry_timeout;
} lf_entry;

/* These two are only the beginnings of structures that libfuse allocates. */
typedef struct {
    int flags;
    unsigned writepage : 1, direct_io : 1, keep_cache : 1;
    unsigned padding;
    uint64_t fh;
} lf_file;

typedef struct {
    unsigned proto_major, proto_minor, max_write, max_read, max_readahead, capable, want;
    unsigned max_background, congestion_threshold;
} lf_connection;

typedef struct {
    void (*init)(void *, lf_connection *);
    void *destroy;
    void (*lookup)(lf_request *, uint64_t, const char *);
    void *forget;
    void (*getattr)(lf_request *, uint64_t, lf_file *);
    void (*setattr)(lf_request *, uint64_t, struct stat *, int, lf_file *);
    void *readlink, *mknod, *mkdir, *unlink, *rmdir, *symlink, *rename, *link;
    void (*open)(lf_request *, uint64_t, lf_file *);
    void (*read)(lf_request *, uint64_t, size_t, off_t, lf_file *);
    void (*write)(lf_request *, uint64_t, const char *, size_t, off_t, lf_file *);
    void *flush;
    void (*release)(lf_request *, uint64_t, lf_file *);
    void *fsync, *opendir;
    void (*readdir)(lf_request *, uint64_t, size_t, off_t, lf_file *);
    void *releasedir, *fsyncdir;
    void (*statfs)(lf_request *, uint64_t);
    void *setxattr, *getxattr, *listxattr, *removexattr, *access, *create, *getlk, *setlk, *bmap, *ioctl, *poll;
    void *write_buf, *retrieve_reply, *forget_multi, *flock;
    void (*fallocate)(lf_request *, uint64_t, int, off_t, off_t, lf_file *);
} lf_operations;

/* Each is `fuse_` and its name in the library. */
#define LF_FUNCTIONS(EACH)                                                                  \
    EACH(lf_session *, session_new, lf_arguments *, const lf_operations *, size_t, void *)  \
    EACH(int, session_mount, lf_session *, const char *)                                    \
    EACH(int, session_loop_mt_31, lf_session *, int)                                        \
    EACH(int, session_fd, lf_session *)                                                     \
    EACH(void, session_exit, lf_session *)                                                  \
    EACH(void, session_unmount, lf_session *)                                               \
    EACH(int, lowlevel_notify_inval_entry, lf_session *, uint64_t, const char *, size_t)    \
    EACH(size_t, add_direntry, lf_request *, char *, size_t, const char *, const struct stat *, off_t) \
    EACH(int, reply_err, lf_request *, int)                                                 \
    EACH(int, reply_entry, lf_request *, const lf_entry *)                                  \
    EACH(int, reply_attr, lf_request *, const struct stat *, double)                        \
    EACH(int, reply_open, lf_request *, const lf_file *)                                    \
    EACH(int, reply_write, lf_request *, size_t)                                            \
    EACH(int, reply_buf, lf_request *, const char *, size_t)                                \
    EACH(int, reply_statfs, lf_request *, const struct statvfs *)

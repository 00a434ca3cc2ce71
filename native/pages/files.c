/* Scattered pages in files, in as few system calls as their order allows. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

#include "location.h"

enum { FILE_SHIFT = 40, MOST_PARTS = 1024 };

int ps_read_pages(int fd, uint64_t size, const uint64_t *numbers, size_t count, uint8_t *out) {
    for (size_t i = 0, run; i < count; i += run) {
        for (run = 1; i + run < count && numbers[i + run] == numbers[i] + run;) run++;
        uint8_t *into = out + i * PS_PAGE;
        uint64_t offset = numbers[i] * PS_PAGE, length = run * PS_PAGE;
        if (offset >= size) return PS_MALFORMED;
        if (length > size - offset) {
            memset(into + (size - offset), 0, length - (size - offset));
            length = size - offset;
        }
        for (uint64_t done = 0; done < length;) {
            ssize_t got = pread(fd, into + done, length - done, (off_t)(offset + done));
            if (got == 0) return PS_MALFORMED;
            if (got < 0 && errno != EINTR) return errno;
            if (got > 0) done += (uint64_t)got;
        }
    }
    return 0;
}

static int write_parts(int fd, struct iovec *parts, int count, uint64_t offset) {
    while (count) {
        ssize_t wrote = pwritev(fd, parts, count, (off_t)offset);
        if (wrote < 0 && errno == EINTR) continue;
        if (wrote <= 0) return wrote ? errno : EIO;
        offset += (uint64_t)wrote;
        for (; count && (size_t)wrote >= parts->iov_len; parts++, count--) wrote -= (ssize_t)parts->iov_len;
        if (count) *parts = (struct iovec){(uint8_t *)parts->iov_base + wrote, parts->iov_len - (size_t)wrote};
    }
    return 0;
}

int ps_write_pages(const int *fds, const uint64_t *sizes, const uint64_t *locations, const uint64_t *targets,
                   size_t count, const uint8_t *pages) {
    uint64_t *sorted = malloc((2 * count + 1) * sizeof *sorted);
    if (!sorted) return ENOMEM;
    uint64_t *sources = sorted + count;
    memcpy(sorted, targets, count * sizeof *sorted);
    for (size_t i = 0; i < count; i++) sources[i] = i ? sources[i - 1] + (locations[i] != locations[i - 1]) : 0;
    int error = ps_sort(sorted, sources, count) ? ENOMEM : 0;
    for (size_t i = 0, run; i < count && !error; i += run) {
        uint64_t file = sorted[i] >> FILE_SHIFT, offset = sorted[i] % (1ull << FILE_SHIFT) * PS_PAGE;
        struct iovec parts[MOST_PARTS];
        int used = 0;
        for (run = 0; i + run < count && run < MOST_PARTS && sorted[i + run] == sorted[i] + run; run++) {
            uint64_t left = sizes[file] - offset - run * PS_PAGE;
            size_t length = left < PS_PAGE ? left : PS_PAGE;
            if (run && sources[i + run] == sources[i + run - 1] + 1) parts[used - 1].iov_len += length;
            else parts[used++] = (struct iovec){(void *)(pages + sources[i + run] * PS_PAGE), length};
        }
        error = write_parts(fds[file], parts, used, offset);
    }
    free(sorted);
    return error;
}

void ps_start_writeback(int fd) {
#ifdef SYNC_FILE_RANGE_WRITE
    sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE);
#else
    (void)fd;
#endif
}

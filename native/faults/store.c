#define _GNU_SOURCE
#include <errno.h>
#include <unistd.h>

#include "api.h"

enum { PAGE = 4096 };

int faults_store(int file, uint8_t *states, const uint64_t *pages, size_t count, const uint8_t *data)
{
    for (size_t start = 0, end; start < count; start = end) {
        for (end = start + 1; end < count && pages[end] == pages[end - 1] + 1; end++)
            ;
        size_t length = (end - start) * PAGE;
        for (size_t done = 0; done < length;) {
            ssize_t written = pwrite(file, data + start * PAGE + done, length - done, pages[start] * PAGE + done);
            if (written < 0 && errno != EINTR)
                return errno;
            done += written < 0 ? 0 : written;
        }
        for (size_t i = start; i < end; i++)
            __atomic_store_n(&states[pages[i]], FAULTS_STORED, __ATOMIC_RELEASE);
    }
    return 0;
}

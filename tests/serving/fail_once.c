/* Preloaded into a handler: its first UFFDIO_COPY fails with EAGAIN, and no event follows. */
#include <errno.h>
#include <linux/userfaultfd.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int ioctl(int descriptor, unsigned long request, ...)
{
    static int failed;
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (request == UFFDIO_COPY && !failed++) {
        fputs("injected EAGAIN\n", stderr);
        ((struct uffdio_copy *)argument)->copy = -EAGAIN;
        errno = EAGAIN;
        return -1;
    }
    return syscall(SYS_ioctl, descriptor, request, argument);
}

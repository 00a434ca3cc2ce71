/* The VM's side of the serving benchmarks, and the least that a userfaultfd handler can be.
 *
 *   file MEM DISK TRACE           replay through a private mapping of MEM
 *   uffd SOCKET SIZE DISK TRACE   replay through userfaultfd, with Firecracker's handshake
 *   handler SOCKET MEM            serve one client after another from a raw file
 *
 * A trace is (is_disk, first page, pages) triples of uint64_t. A replay prints its seconds and a sum
 * of what it read, and then keeps its memory until its standard input closes. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096 };

#define TRY(call) ({ long result_ = (long)(call); if (result_ == -1) err(1, #call); result_; })

typedef union {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
} one_descriptor;

static void *map_file(const char *path, size_t *size)
{
    int file = TRY(open(path, O_RDONLY));
    *size = TRY(lseek(file, 0, SEEK_END));
    return (void *)TRY(mmap(NULL, *size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file, 0));
}

static struct sockaddr_un address_of(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    return address;
}

static void *map_served(const char *path, size_t size)
{
    int faults = TRY(syscall(SYS_userfaultfd, O_NONBLOCK));
    TRY(ioctl(faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API, .features = UFFD_FEATURE_EVENT_REMOVE}));
    uint64_t base = TRY(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    struct uffdio_register region = {.range = {base, size}, .mode = UFFDIO_REGISTER_MODE_MISSING};
    TRY(ioctl(faults, UFFDIO_REGISTER, &region));

    char text[200];
    struct iovec body = {text, sprintf(text, "[{\"base_host_virt_addr\":%" PRIu64 ",\"size\":%zu,\"offset\":0}]", base, size)};
    one_descriptor rights = {.header = {CMSG_LEN(sizeof faults), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), &faults, sizeof faults);
    struct sockaddr_un address = address_of(path);
    int connection = TRY(socket(AF_UNIX, SOCK_STREAM, 0));
    TRY(connect(connection, (struct sockaddr *)&address, sizeof address));
    TRY(sendmsg(connection, &(struct msghdr){NULL, 0, &body, 1, &rights, sizeof rights, 0}, 0));
    return (void *)base;
}

static void replay(const char *memory, const char *disk_path, const char *trace_path)
{
    static uint64_t block[(1 << 20) / 8];
    size_t length;
    const uint64_t *trace = map_file(trace_path, &length);
    int disk = TRY(open(disk_path, O_RDONLY));
    uint64_t sum = 0;
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (const uint64_t *step = trace; step < trace + length / 8; step += 3) {
        if (step[0] && (step[2] * PAGE > sizeof block || pread(disk, block, step[2] * PAGE, step[1] * PAGE) < 0))
            err(1, "reading the disk");
        const char *data = step[0] ? (char *)block : memory + step[1] * PAGE;
        for (uint64_t page = 0; page < step[2]; page++)
            sum = sum * 31 + *(const uint64_t *)(data + page * PAGE + 64);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f %" PRIu64 "\n", end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9, sum);
    fflush(stdout);
    getchar();
}

static void handle(const char *path, const char *memory)
{
    struct sockaddr_un address = address_of(path);
    int listener = TRY(socket(AF_UNIX, SOCK_STREAM, 0));
    TRY(bind(listener, (struct sockaddr *)&address, sizeof address));
    TRY(listen(listener, 1));
    puts("listening");
    fflush(stdout);
    for (;;) {
        int connection = TRY(accept(listener, NULL, NULL)), faults;
        char text[200] = "";
        one_descriptor rights;
        struct iovec body = {text, sizeof text - 1};
        TRY(recvmsg(connection, &(struct msghdr){NULL, 0, &body, 1, &rights, sizeof rights, 0}, 0));
        memcpy(&faults, CMSG_DATA(&rights.header), sizeof faults);
        uint64_t base = strtoull(strchr(text, ':') + 1, NULL, 10);
        struct pollfd watched[2] = {{faults, POLLIN, 0}, {connection, POLLIN, 0}};
        while (TRY(poll(watched, 2, -1)) && !watched[1].revents) {
            struct uffd_msg event;
            if (read(faults, &event, sizeof event) != sizeof event)
                continue;
            uint64_t page = event.arg.pagefault.address & -(uint64_t)PAGE;
            struct uffdio_copy copy = {.dst = page, .src = (uintptr_t)memory + page - base, .len = PAGE};
            TRY(ioctl(faults, UFFDIO_COPY, &copy));
        }
        close(faults);
        close(connection);
    }
}

int main(int count, char **words)
{
    size_t size;
    if (count == 5 && !strcmp(words[1], "file"))
        replay(map_file(words[2], &size), words[3], words[4]);
    else if (count == 6 && !strcmp(words[1], "uffd"))
        replay(map_served(words[2], strtoull(words[3], NULL, 10)), words[4], words[5]);
    else if (count == 4 && !strcmp(words[1], "handler"))
        handle(words[2], map_file(words[3], &size));
    else
        errx(2, "unknown usage: see the top of the source");
}

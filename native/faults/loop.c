/* One thread reads a VM's events and makes all its copies. That orders them: a copy either precedes a
 * REMOVE and is discarded with it, fails with EAGAIN while it is pending, or sees `removed` set. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "api.h"

enum {
    PAGE = 4096,
    HUGE_PAGE = 2 << 20,
    EVENT_BATCH = 64,
    MAX_WAITING = 16384,
    PLACE_BATCH_PAGES = 32,
    RETRY_MS = 1,
};

/* Outcomes of a copy, beside 0 and errno values. */
enum { NOT_KNOWN = -1 };

typedef struct {
    const faults_region *region;
    uint64_t page;
    bool writing;
    bool asked;
} fault;

struct faults_vm {
    int userfaultfd, wanted, bell;
    faults_region *regions;
    size_t region_count;
    const uint8_t *image, *states;
    uint8_t *touched;
    /* Indexed like the image. A page goes missing again only by another discard, so marks are final. */
    uint8_t *removed;
    fault waiting[MAX_WAITING];
    size_t waiting_count;
    const uint64_t *runs;
    size_t run_count, next_run;
    uint64_t done_in_run;
    bool stopping;
};

static uint8_t zeros[HUGE_PAGE] __attribute__((aligned(PAGE)));

static uint64_t address_of(const faults_region *region, uint64_t page)
{
    return region->address + page * PAGE - region->offset;
}

static uint64_t page_at(const faults_region *region, uint64_t address)
{
    return (region->offset + address - region->address) / PAGE;
}

static uint64_t unit_start(const faults_region *region, uint64_t page)
{
    return page_at(region, address_of(region, page) & ~(region->unit - 1));
}

static int state_of(const faults_vm *vm, uint64_t page)
{
    return vm->removed[page] ? FAULTS_ZERO : __atomic_load_n(&vm->states[page], __ATOMIC_ACQUIRE);
}

/* Fill `length` bytes at `address` from `source`, or with the shared zero page if that is NULL. */
static int fill(faults_vm *vm, uint64_t address, uint64_t length, const uint8_t *source, uint64_t unit)
{
    for (uint64_t done = 0; done < length;) {
        struct uffdio_range rest = {address + done, length - done};
        int64_t progress;
        if (source) {
            struct uffdio_copy copy = {.dst = rest.start, .src = (uintptr_t)source + done, .len = rest.len};
            if (ioctl(vm->userfaultfd, UFFDIO_COPY, &copy) == 0)
                return 0;
            progress = copy.copy;
        } else {
            struct uffdio_zeropage zero = {.range = rest};
            if (ioctl(vm->userfaultfd, UFFDIO_ZEROPAGE, &zero) == 0)
                return 0;
            progress = zero.zeropage;
        }
        if (progress > 0) {
            done += progress;
        } else if (errno == EEXIST || errno == ENOENT) {
            /* Already there, or unmapped since. Either way nobody may be left asleep on it. */
            rest.len = unit;
            ioctl(vm->userfaultfd, UFFDIO_WAKE, &rest);
            done += unit;
        } else if (errno != EINTR) {
            return errno;
        }
    }
    return 0;
}

static int copy_unit(faults_vm *vm, const faults_region *region, uint64_t first, bool writing)
{
    uint64_t count = region->unit / PAGE, stored = 0;
    for (uint64_t page = first; page < first + count; page++) {
        int state = state_of(vm, page);
        if (state == FAULTS_UNKNOWN)
            return NOT_KNOWN;
        stored += state == FAULTS_STORED;
    }
    /* Huge pages have no zero page, and a writer would only fault again to copy it. */
    const uint8_t *blank = count > 1 || writing ? zeros : NULL;
    /* Zero pages are holes in the page file, so a unit that mixes both kinds is right as it lies there. */
    const uint8_t *source = stored ? vm->image + first * PAGE : blank;
    return fill(vm, address_of(region, first), region->unit, source, region->unit);
}

static void note_removal(faults_vm *vm, uint64_t start, uint64_t end)
{
    for (const faults_region *region = vm->regions; region < vm->regions + vm->region_count; region++) {
        uint64_t from = start > region->address ? start : region->address;
        uint64_t to = end < region->address + region->size ? end : region->address + region->size;
        /* The kernel frees only whole huge pages. */
        from = (from + region->unit - 1) & ~(region->unit - 1);
        to &= ~(region->unit - 1);
        if (from < to)
            memset(vm->removed + page_at(region, from), 1, (to - from) / PAGE);
    }
}

static int note_fault(faults_vm *vm, uint64_t address, bool writing)
{
    for (const faults_region *region = vm->regions; region < vm->regions + vm->region_count; region++) {
        if (address - region->address < region->size) {
            if (vm->waiting_count == MAX_WAITING)
                return ENOBUFS;
            uint64_t page = unit_start(region, page_at(region, address));
            memset(vm->touched + page, 1, region->unit / PAGE);
            vm->waiting[vm->waiting_count++] = (fault){region, page, writing, false};
            return 0;
        }
    }
    return EFAULT;
}

/* Faults are only queued here, so all of a batch's REMOVEs apply before any of them is served. */
static int read_events(faults_vm *vm)
{
    struct uffd_msg events[EVENT_BATCH];
    ssize_t length = read(vm->userfaultfd, events, sizeof events);
    if (length < 0)
        return errno == EAGAIN || errno == EINTR ? 0 : errno;
    int error = 0;
    for (struct uffd_msg *event = events; event < events + length / sizeof *events && !error; event++) {
        if (event->event == UFFD_EVENT_REMOVE)
            note_removal(vm, event->arg.remove.start, event->arg.remove.end);
        else if (event->event == UFFD_EVENT_PAGEFAULT)
            error = note_fault(vm, event->arg.pagefault.address,
                               event->arg.pagefault.flags & UFFD_PAGEFAULT_FLAG_WRITE);
        else if (event->event == UFFD_EVENT_FORK)
            close(event->arg.fork.ufd);
    }
    return error;
}

/* Sets `retry` if some fault must be tried again even though no event comes. */
static int serve_waiting(faults_vm *vm, bool *retry)
{
    size_t kept = 0;
    for (size_t i = 0; i < vm->waiting_count; i++) {
        fault *waiting = &vm->waiting[i];
        int outcome = copy_unit(vm, waiting->region, waiting->page, waiting->writing);
        if (outcome == 0)
            continue;
        if (outcome != NOT_KNOWN && outcome != EAGAIN)
            return outcome;
        if (outcome == NOT_KNOWN && !waiting->asked) {
            uint64_t request[2] = {waiting->page, waiting->region->unit / PAGE};
            waiting->asked = write(vm->wanted, request, sizeof request) == sizeof request;
        }
        *retry |= outcome == EAGAIN || !waiting->asked;
        vm->waiting[kept++] = *waiting;
    }
    vm->waiting_count = kept;
    return 0;
}

/* Place pages from `first` on that are alike, up to `*count`, which is set to how many that was. */
static int place_some(faults_vm *vm, uint64_t first, uint64_t *count)
{
    for (const faults_region *region = vm->regions; region < vm->regions + vm->region_count; region++) {
        if (first * PAGE - region->offset >= region->size)
            continue;
        if (region->unit > PAGE) {
            uint64_t start = unit_start(region, first);
            *count = start + region->unit / PAGE - first;
            return copy_unit(vm, region, start, false);
        }
        uint64_t alike = 1, end = (region->offset + region->size) / PAGE;
        int state = state_of(vm, first);
        while (alike < *count && first + alike < end && state_of(vm, first + alike) == state)
            alike++;
        *count = alike;
        if (state == FAULTS_UNKNOWN)
            return NOT_KNOWN;
        const uint8_t *source = state == FAULTS_STORED ? vm->image + first * PAGE : NULL;
        return fill(vm, address_of(region, first), alike * PAGE, source, PAGE);
    }
    *count = 1;
    return 0;
}

static bool has_runs(faults_vm *vm)
{
    return vm->next_run < __atomic_load_n(&vm->run_count, __ATOMIC_ACQUIRE);
}

static int place_batch(faults_vm *vm, bool *retry)
{
    for (uint64_t placed = 0; placed < PLACE_BATCH_PAGES && has_runs(vm);) {
        const uint64_t *run = vm->runs + 2 * vm->next_run;
        uint64_t count = run[1] - vm->done_in_run;
        count = count < PLACE_BATCH_PAGES ? count : PLACE_BATCH_PAGES;
        int outcome = place_some(vm, run[0] + vm->done_in_run, &count);
        if (outcome == EAGAIN) {
            *retry = true;
            return 0;
        }
        if (outcome > 0)
            return outcome;
        placed += count;
        vm->done_in_run += count;
        if (vm->done_in_run >= run[1]) {
            vm->done_in_run = 0;
            vm->next_run++;
        }
    }
    return 0;
}

int faults_run(faults_vm *vm)
{
    struct pollfd watched[2] = {{vm->userfaultfd, POLLIN, 0}, {vm->bell, POLLIN, 0}};
    bool retry = false;
    int error = 0;
    while (!error && !__atomic_load_n(&vm->stopping, __ATOMIC_ACQUIRE)) {
        if (poll(watched, 2, retry ? RETRY_MS : has_runs(vm) ? 0 : -1) < 0) {
            error = errno == EINTR ? 0 : errno;
            continue;
        }
        if (watched[0].revents & (POLLERR | POLLHUP | POLLNVAL))
            return EINVAL;
        eventfd_t rings;
        if (watched[1].revents)
            eventfd_read(vm->bell, &rings);
        retry = false;
        if (watched[0].revents)
            error = read_events(vm);
        if (!error)
            error = serve_waiting(vm, &retry);
        if (!error && !retry)
            error = place_batch(vm, &retry);
    }
    return error == ESRCH ? 0 : error;
}

faults_vm *faults_open(int userfaultfd, int wanted, const faults_region *regions, size_t region_count,
                       const uint8_t *image, const uint8_t *states, uint8_t *touched, uint64_t page_count)
{
    faults_vm *vm = calloc(1, sizeof *vm);
    if (!vm)
        return NULL;
    vm->userfaultfd = userfaultfd;
    vm->wanted = wanted;
    vm->region_count = region_count;
    vm->image = image;
    vm->states = states;
    vm->touched = touched;
    vm->regions = calloc(region_count, sizeof *regions);
    vm->removed = calloc(page_count, 1);
    vm->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (!vm->regions || !vm->removed || vm->bell < 0) {
        int error = errno;
        faults_close(vm);
        errno = error;
        return NULL;
    }
    memcpy(vm->regions, regions, region_count * sizeof *regions);
    return vm;
}

void faults_wake(faults_vm *vm)
{
    eventfd_write(vm->bell, 1);
}

void faults_place(faults_vm *vm, const uint64_t *runs, size_t run_count)
{
    vm->runs = runs;
    __atomic_store_n(&vm->run_count, run_count, __ATOMIC_RELEASE);
    faults_wake(vm);
}

void faults_stop(faults_vm *vm)
{
    __atomic_store_n(&vm->stopping, true, __ATOMIC_RELEASE);
    faults_wake(vm);
}

void faults_close(faults_vm *vm)
{
    if (vm->bell >= 0)
        close(vm->bell);
    free(vm->removed);
    free(vm->regions);
    free(vm);
}

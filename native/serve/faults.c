/* One thread reads a VM's events and makes all its copies. That orders them: a copy either precedes a
 * REMOVE and is discarded with it, fails with EAGAIN while it is pending, or sees `removed` set. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "linger.h"
#include "serve.h"

enum {
    PAGE = PS_PAGE,
    HUGE_PAGE = 2 << 20,
    EVENT_BATCH = 64,
    MAX_WAITING = 16384,
    PLACE_BATCH_PAGES = 32,
    RETRY_MS = 1,
};

/* Outcomes of a copy, beside 0 and errno values. */
enum { NOT_KNOWN = -1 };

typedef struct {
    const ps_region *region;
    uint64_t page;
    bool writing;
    bool asked;
} fault;

/* From another thread: the pages of a unit, or runs to place. */
typedef struct message {
    struct message *next;
    uint64_t first;
    size_t count;
    uint64_t words[];
} message;

typedef struct {
    message *first, *last;
} queue;

struct ps_faults {
    int userfaultfd, wanted, bell;
    ps_region *regions;
    size_t region_count;
    ps_image *image;
    ps_touches *touches;
    /* Indexed like the image. A page goes missing again only by another discard, so marks are final. */
    uint8_t *removed;
    uint8_t *unit;
    fault waiting[MAX_WAITING];
    size_t waiting_count;
    pthread_mutex_t lock; /* guards the two queues */
    queue supplied, to_place;
    message *placing;
    size_t next_run;
    uint64_t done_in_run;
    atomic_bool stopping;
};

static uint8_t zeros[HUGE_PAGE] __attribute__((aligned(PAGE)));

static uint64_t address_of(const ps_region *region, uint64_t page)
{
    return region->address + page * PAGE - region->offset;
}

static uint64_t page_at(const ps_region *region, uint64_t address)
{
    return (region->offset + address - region->address) / PAGE;
}

static uint64_t unit_start(const ps_region *region, uint64_t page)
{
    return page_at(region, address_of(region, page) & ~(region->unit - 1));
}

static int send_message(ps_faults *vm, queue *to, uint64_t first, size_t count, const void *body, size_t bytes)
{
    message *sent = malloc(sizeof *sent + bytes);
    if (!sent)
        return PS_NO_MEMORY;
    *sent = (message){NULL, first, count};
    memcpy(sent->words, body, bytes);
    pthread_mutex_lock(&vm->lock);
    *(to->first ? &to->last->next : &to->first) = sent;
    to->last = sent;
    pthread_mutex_unlock(&vm->lock);
    eventfd_write(vm->bell, 1);
    return 0;
}

static message *receive(ps_faults *vm, queue *from)
{
    pthread_mutex_lock(&vm->lock);
    message *received = from->first;
    if (received)
        from->first = received->next;
    pthread_mutex_unlock(&vm->lock);
    return received;
}

static bool is_zero(ps_faults *vm, uint64_t page)
{
    uint64_t location;
    ps_image_locate(vm->image, page, 1, &location);
    return vm->removed[page] || location == PS_ZERO;
}

/* Fill `length` bytes at `address` from `source`, or with the shared zero page if that is NULL. */
static int fill(ps_faults *vm, uint64_t address, uint64_t length, const uint8_t *source, uint64_t unit)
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

/* `supplied` is the unit's pages, or NULL to look for them on this node. */
static int copy_unit(ps_faults *vm, const ps_region *region, uint64_t first, bool writing, const uint8_t *supplied)
{
    uint64_t count = region->unit / PAGE;
    const uint8_t *source = supplied ? supplied : vm->unit;
    /* Huge pages have no zero page, and a writer would only fault again to copy it. */
    if (vm->removed[first] || (count == 1 && is_zero(vm, first)))
        source = count > 1 || writing ? zeros : NULL;
    else if (!supplied && !ps_image_read(vm->image, first, count, vm->unit))
        return NOT_KNOWN;
    return fill(vm, address_of(region, first), region->unit, source, region->unit);
}

static void note_removal(ps_faults *vm, uint64_t start, uint64_t end)
{
    for (const ps_region *region = vm->regions; region < vm->regions + vm->region_count; region++) {
        uint64_t from = start > region->address ? start : region->address;
        uint64_t to = end < region->address + region->size ? end : region->address + region->size;
        /* The kernel frees only whole huge pages. */
        from = (from + region->unit - 1) & ~(region->unit - 1);
        to &= ~(region->unit - 1);
        if (from < to)
            memset(vm->removed + page_at(region, from), 1, (to - from) / PAGE);
    }
}

static int note_fault(ps_faults *vm, uint64_t address, bool writing)
{
    for (const ps_region *region = vm->regions; region < vm->regions + vm->region_count; region++) {
        if (address - region->address < region->size) {
            if (vm->waiting_count == MAX_WAITING)
                return ENOBUFS;
            uint64_t page = unit_start(region, page_at(region, address));
            ps_touches_add(vm->touches, page, region->unit / PAGE);
            vm->waiting[vm->waiting_count++] = (fault){region, page, writing, false};
            return 0;
        }
    }
    return EFAULT;
}

/* Faults are only queued here, so all of a batch's REMOVEs apply before any of them is served. */
static int read_events(ps_faults *vm)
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
static int serve_waiting(ps_faults *vm, const message *supplied, bool *retry)
{
    size_t kept = 0;
    for (size_t i = 0; i < vm->waiting_count; i++) {
        fault *waiting = &vm->waiting[i];
        uint64_t request[2] = {waiting->page, waiting->region->unit / PAGE};
        bool answered = supplied && supplied->first == request[0] && supplied->count == request[1];
        int outcome = copy_unit(vm, waiting->region, waiting->page, waiting->writing,
                                answered ? (const uint8_t *)supplied->words : NULL);
        if (outcome == 0)
            continue;
        if (outcome != NOT_KNOWN && outcome != EAGAIN)
            return outcome;
        waiting->asked &= !answered;
        if (outcome == NOT_KNOWN && !waiting->asked)
            waiting->asked = write(vm->wanted, request, sizeof request) == sizeof request;
        *retry |= outcome == EAGAIN || !waiting->asked;
        vm->waiting[kept++] = *waiting;
    }
    vm->waiting_count = kept;
    return 0;
}

/* Place pages from `first` on that are alike, up to `*count`, which is set to how many that was. */
static int place_some(ps_faults *vm, uint64_t first, uint64_t *count)
{
    for (const ps_region *region = vm->regions; region < vm->regions + vm->region_count; region++) {
        if (first * PAGE - region->offset >= region->size)
            continue;
        if (region->unit > PAGE) {
            uint64_t start = unit_start(region, first);
            *count = start + region->unit / PAGE - first;
            return copy_unit(vm, region, start, false, NULL);
        }
        uint64_t alike = 1, end = (region->offset + region->size) / PAGE;
        bool zero = is_zero(vm, first);
        while (alike < *count && first + alike < end && is_zero(vm, first + alike) == zero)
            alike++;
        *count = alike;
        if (!zero && !ps_image_read(vm->image, first, alike, vm->unit))
            return NOT_KNOWN;
        const uint8_t *source = zero ? NULL : vm->unit;
        return fill(vm, address_of(region, first), alike * PAGE, source, PAGE);
    }
    *count = 1;
    return 0;
}

static bool has_runs(ps_faults *vm)
{
    while (!vm->placing || vm->next_run == vm->placing->count) {
        free(vm->placing);
        vm->next_run = 0;
        if (!(vm->placing = receive(vm, &vm->to_place)))
            return false;
    }
    return true;
}

static int place_batch(ps_faults *vm, bool *retry)
{
    for (uint64_t placed = 0; placed < PLACE_BATCH_PAGES && has_runs(vm);) {
        const uint64_t *run = vm->placing->words + 2 * vm->next_run;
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

int ps_faults_run(ps_faults *vm)
{
    struct pollfd watched[2] = {{vm->userfaultfd, POLLIN, 0}, {vm->bell, POLLIN, 0}};
    bool retry = false;
    int error = 0;
    while (!error && !vm->stopping) {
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
        for (message *supplied; !error && (supplied = receive(vm, &vm->supplied)); free(supplied))
            error = serve_waiting(vm, supplied, &retry);
        if (!error)
            error = serve_waiting(vm, NULL, &retry);
        if (!error && !retry)
            error = place_batch(vm, &retry);
        if (watched[0].revents && !vm->waiting_count && !has_runs(vm))
            linger(vm->userfaultfd);
    }
    return error == ESRCH ? 0 : error;
}

ps_faults *ps_faults_new(int userfaultfd, int wanted, const ps_region *regions, size_t region_count,
                         ps_image *image, uint64_t pages, ps_touches *touches)
{
    ps_faults *vm = calloc(1, sizeof *vm);
    if (!vm)
        return NULL;
    pthread_mutex_init(&vm->lock, NULL);
    vm->userfaultfd = userfaultfd;
    vm->wanted = wanted;
    vm->region_count = region_count;
    vm->image = image;
    vm->touches = touches;
    vm->regions = calloc(region_count, sizeof *regions);
    vm->removed = calloc(pages, 1);
    vm->unit = aligned_alloc(PAGE, HUGE_PAGE);
    vm->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (!vm->regions || !vm->removed || !vm->unit || vm->bell < 0) {
        int error = errno;
        ps_faults_free(vm);
        errno = error;
        return NULL;
    }
    memcpy(vm->regions, regions, region_count * sizeof *regions);
    return vm;
}

int ps_faults_supply(ps_faults *vm, uint64_t first, const uint8_t *pages, size_t count)
{
    return send_message(vm, &vm->supplied, first, count, pages, count * PAGE);
}

int ps_faults_place(ps_faults *vm, const uint64_t *runs, size_t run_count)
{
    return run_count ? send_message(vm, &vm->to_place, 0, run_count, runs, 2 * run_count * sizeof *runs) : 0;
}

void ps_faults_stop(ps_faults *vm)
{
    vm->stopping = true;
    eventfd_write(vm->bell, 1);
}

void ps_faults_free(ps_faults *vm)
{
    if (vm->bell >= 0)
        close(vm->bell);
    for (message *left; (left = receive(vm, &vm->supplied)) || (left = receive(vm, &vm->to_place));)
        free(left);
    pthread_mutex_destroy(&vm->lock);
    free(vm->placing);
    free(vm->unit);
    free(vm->removed);
    free(vm->regions);
    free(vm);
}

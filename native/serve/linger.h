#pragma once
#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* Having answered a fault, watch for the next for a moment. A guest's faults come in bursts, and waking a
   processor that has gone idle takes longer than serving one. Any other thread that wants to run goes first. */
static inline void linger(int fd) {
    enum { LINGER_NS = 100000 };
    static atomic_flag lingering = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&lingering)) return;
    for (int64_t until = now_ns() + LINGER_NS; !poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) && now_ns() < until;) sched_yield();
    atomic_flag_clear(&lingering);
}

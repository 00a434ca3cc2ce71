/* The userfaultfd loop for one VM. It copies pages that the caller has put in a page file, and asks
 * for the rest. "Page" means 4 KiB of the image; a "unit" is what a region faults by, 4 KiB or 2 MiB. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* What the page file knows of a page. A state changes once, from FAULTS_UNKNOWN. */
enum { FAULTS_UNKNOWN = 0, FAULTS_STORED = 1, FAULTS_ZERO = 2 };

typedef struct {
    uint64_t address;
    uint64_t size;
    uint64_t offset;
    uint64_t unit;
} faults_region;

typedef struct faults_vm faults_vm;

/* Write `count` pages of `data` to their places in the page file, then mark them. Returns 0 or an errno. */
int faults_store(int file, uint8_t *states, const uint64_t *pages, size_t count, const uint8_t *data);

/* `image` maps the page file; `states` and `touched` have a byte for each of its pages. They, and both
 * descriptors, stay the caller's and must outlive the loop. Regions must be aligned and inside the image.
 * For a fault on an unknown page, the loop writes two uint64_t to the non-blocking pipe `wanted`: the
 * unit's first page and its number of pages. Returns NULL and sets errno on failure. */
faults_vm *faults_open(int userfaultfd, int wanted, const faults_region *regions, size_t region_count,
                       const uint8_t *image, const uint8_t *states, uint8_t *touched, uint64_t page_count);

/* Serve until faults_stop or the VM's end (0), or a failure (its errno; EFAULT for a fault in no region). */
int faults_run(faults_vm *vm);

/* The next three may be called from any thread. */

/* More pages are known. */
void faults_wake(faults_vm *vm);

/* Put known pages into the VM while no fault waits. Call it once; `runs` holds (first page, count)
 * pairs and must outlive the loop. */
void faults_place(faults_vm *vm, const uint64_t *runs, size_t run_count);

void faults_stop(faults_vm *vm);

void faults_close(faults_vm *vm);

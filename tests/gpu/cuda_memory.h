// The stand-in driver's memory. The device's is inaccessible except while queued work runs, so a host that touches
// it faults.
#pragma once

#include <sys/mman.h>

#include "cuda_objects.h"

constexpr char POISON = -1;

struct Allocation : Object {
    size_t size;
    bool is_pinned;  // and so the host's
};

static std::map<Address, Allocation *> allocations;  // also dead ones, whose addresses are never used again
static std::map<char *, size_t> device_pages;

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static void protect_device(int protection) {
    for (auto [start, size] : device_pages) mprotect(start, size, protection);
}

// Null for the host's ordinary memory.
static Allocation *allocation_at(Address address, size_t size) {
    auto found = allocations.upper_bound(address);
    if (found == allocations.begin()) return nullptr;
    --found;
    if (address - found->first > found->second->size) return nullptr;
    REQUIRE(address - found->first + size <= found->second->size, "%zu bytes outside any allocation", size);
    return found->second;
}

static void *inside(Address address, size_t size) {
    Allocation *allocation = allocation_at(address, size);
    REQUIRE(allocation && !allocation->is_pinned, "an address outside any allocation");
    valid(allocation, "allocation");
    return (void *)address;
}

static bool is_pinned(const void *host, size_t size) {
    Allocation *allocation = allocation_at((Address)host, size);
    REQUIRE(!allocation || allocation->is_pinned, "device memory in place of the host's");
    return allocation && valid(allocation, "allocation");
}

// Between inaccessible pages, full of NaN. It is aligned to 16 bytes, less than the driver's 256, to end near the page.
static int allocate(Address *address, size_t size, bool is_pinned) {
    REQUIRE(size, "an allocation of 0 bytes");
    if (size > MEMORY) return OUT_OF_MEMORY;
    size_t pages = round_up(size, PAGE);
    char *start = (char *)mmap(nullptr, pages + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
    if (mprotect(start, pages, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
    memset(start, POISON, pages);
    if (is_pinned)
        madvise(start, pages, MADV_DONTFORK);
    else
        mprotect(start, device_pages[start] = pages, PROT_NONE);
    *address = (Address)start + pages - round_up(size, 16);
    Allocation *allocation = allocations[*address] = create<Allocation>("allocation");
    return allocation->size = size, allocation->is_pinned = is_pinned, 0;
}

// It waits for nothing, which is all that the driver promises.
static int release(Address address, bool is_pinned) {
    REQUIRE(allocations.count(address) && allocations[address]->is_pinned == is_pinned, "an invalid allocation");
    Allocation *allocation = valid(allocations[address], "allocation");
    size_t pages = round_up(allocation->size, PAGE);
    char *start = (char *)(address / PAGE * PAGE), *data = (char *)address;
    mprotect(start, pages, PROT_READ);
    for (char *at = start; at < start + pages; at = at + 1 == data ? data + allocation->size : at + 1)
        REQUIRE((at >= data && at < data + allocation->size) || *at == POISON, "a kernel wrote outside an allocation");
    mmap(start, pages, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    device_pages.erase(start);
    return allocation->is_live = false, 0;
}

extern "C" {

int cuMemAlloc_v2(Address *address, size_t size) {
    IN_CONTEXT;
    return allocate(address, size, false);
}

int cuMemFree_v2(Address address) {
    IN_CONTEXT;
    return release(address, false);
}

int cuMemAllocHost_v2(void **memory, size_t size) {
    IN_CONTEXT;
    return allocate((Address *)memory, size, true);
}

int cuMemFreeHost(void *memory) {
    IN_CONTEXT;
    return release((Address)memory, true);
}

// A pointer that the driver does not know is no error.
int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, Address pointer) {
    IN_CONTEXT;
    Allocation *found = allocation_at(pointer, 0);
    if (found && !found->is_live) found = nullptr;
    std::map<int, int> known = {
        {2, found ? found->is_pinned ? 1 : 2 : 0}, {8, 0}, {9, found ? found->card - cards.data() : -2}};
    for (unsigned number = 0; number < count; number++) {
        REQUIRE(known.count(attributes[number]), "the unknown attribute %d", attributes[number]);
        *(int *)values[number] = known[attributes[number]];
    }
    return 0;
}
}

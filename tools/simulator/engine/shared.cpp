// Checks on shared memory: bounds, reads of what was never written, and races.
//
// A block barrier starts a new epoch, which orders everything. Within an epoch, only bar.warp.sync
// orders two threads. A race is therefore found whichever way the scheduler interleaved it.
#include "machine.h"

namespace {

const char* const NAMES[] = {"plain read", "plain write", "atomic read", "atomic write"};

const u8 CONFLICTS[] = {
    1 << PLAIN_WRITE | 1 << ATOMIC_WRITE,
    1 << PLAIN_READ | 1 << PLAIN_WRITE | 1 << ATOMIC_READ | 1 << ATOMIC_WRITE,
    1 << PLAIN_WRITE,
    1 << PLAIN_READ | 1 << PLAIN_WRITE,
};

void check_ordered(Step& step, int lane, const Visitors& visitors, int earlier, u64 address) {
    auto race = [&](int thread, s32 pc) {
        Fault found = fault(step, lane,
                            "shared-memory race at address %#llx: no barrier since the %s by "
                            "thread %d", (unsigned long long)address, NAMES[earlier], thread);
        found.other_pc = pc;
        return found;
    };
    const Warp& warp = step.warp;
    if (visitors.warp != warp.index)
        throw race(visitors.warp * WARP_SIZE + lowest(visitors.lanes), visitors.pc);
    if (visitors.stranger != NONE) throw race(visitors.stranger, visitors.stranger_pc);
    FOR_LANES(other, visitors.lanes & ~bit(lane))
        if (warp.ordered[lane][other] <= visitors.clock)
            throw race(warp.index * WARP_SIZE + other, visitors.pc);
}

void record(const Step& step, int lane, Granule& granule, Access access) {
    const Warp& warp = step.warp;
    Visitors& visitors = granule.visitors[access];
    if (!(granule.accesses >> access & 1)) {
        granule.accesses |= 1 << access;
        visitors.stranger = NONE;
        visitors.lanes = 0;
    } else if (visitors.warp != warp.index) {
        visitors.stranger = visitors.warp * WARP_SIZE + lowest(visitors.lanes);
        visitors.stranger_pc = visitors.pc;
        visitors.lanes = 0;
    } else if (visitors.clock != warp.clock) {
        // Keeping them under the newer clock would report races that a warp barrier prevents.
        visitors.lanes = 0;
    }
    visitors.lanes |= bit(lane);
    visitors.warp = warp.index;
    visitors.clock = warp.clock;
    visitors.pc = step.pc;
}

}  // namespace

void lay_out_shared(const Launch& launch, Block& block) {
    if (launch.variable_count == 0) return;
    block.shared.resize(launch.variables[launch.variable_count - 1].end);
    block.granules.resize(block.shared.size() >> launch.granule_shift);
    for (u64 index = 0; index < launch.variable_count; index++) {
        Range variable = launch.variables[index];
        for (u64 at = variable.start; at + launch.granule <= variable.end; at += launch.granule)
            block.granules[at >> launch.granule_shift].in_bounds = true;
    }
}

u8* touch_shared(Step& step, int lane, u64 address, u32 size, Access access, bool reads) {
    Block& block = *step.warp.block;
    int shift = step.launch.granule_shift;
    for (u64 index = address >> shift; index <= (address + size - 1) >> shift; index++) {
        if (index >= block.granules.size() || !block.granules[index].in_bounds)
            throw fault(step, lane, "out-of-bounds access to %u bytes at shared address %#llx",
                        size, (unsigned long long)address);
        Granule& granule = block.granules[index];
        if (reads && granule.writer != block.serial)
            throw fault(step, lane, "read of shared address %#llx, which this block never wrote",
                        (unsigned long long)address);
        if (!reads) granule.writer = block.serial;
        if (granule.epoch != block.epoch) granule.epoch = block.epoch, granule.accesses = 0;
        FOR_LANES(earlier, granule.accesses & CONFLICTS[access])
            check_ordered(step, lane, granule.visitors[earlier], earlier, address);
        record(step, lane, granule, access);
    }
    return &block.shared[address];
}

// A warp barrier also passes on whatever its lanes were ordered after.
void order_lanes(Warp& warp, Mask lanes) {
    u32 joined[WARP_SIZE] = {};
    warp.clock++;
    FOR_LANES(lane, lanes)
        for (int other = 0; other < WARP_SIZE; other++)
            if (u32 seen = warp.ordered[lane][other]; seen > joined[other]) joined[other] = seen;
    FOR_LANES(lane, lanes) joined[lane] = warp.clock;
    FOR_LANES(lane, lanes) __builtin_memcpy(warp.ordered[lane], joined, sizeof joined);
}

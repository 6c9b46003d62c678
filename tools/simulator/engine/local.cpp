// Local memory. Every thread sees its own bytes at the same addresses, so there are no races.
#include "machine.h"

void poison_local(const Launch& launch, Warp& warp) {
    if (launch.local_count == 0) return;
    warp.local.assign(WARP_SIZE * launch.locals[launch.local_count - 1].end, launch.poison);
}

u8* touch_local(Step& step, int lane, u64 address, u32 size) {
    std::vector<u8>& bytes = step.warp.local;
    for (u64 index = 0; index < step.launch.local_count; index++) {
        Range variable = step.launch.locals[index];
        if (address >= variable.start && address < variable.end && variable.end - address >= size)
            return &bytes[lane * (bytes.size() / WARP_SIZE) + address];
    }
    throw fault(step, lane, "out-of-bounds access to %u bytes at local address %#llx", size,
                (unsigned long long)address);
}

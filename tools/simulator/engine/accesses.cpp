// Loads, stores and atomics. Memory is sequentially consistent, except for repeated weak loads.
#include <cstring>

#include "numbers.h"

namespace {

// Turns the address operand of each lane into a checked host pointer.
struct Locator {
    Step& step;
    const Row& base;
    const u64 address_bits, offset, size;
    const Access access;
    const bool reads;
    const Space space;
    Range known = {0, 0};  // The allocation of the previous lane, which is usually the next one's.

    Locator(Step& step, Access access, bool reads)
        : step(step), base(*step.in[0]), address_bits(step.instruction->flag ? ~0u : ~0ull),
          offset(s64(step.instruction->offset)), size(step.form->size * step.form->count),
          access(access), reads(reads), space(step.form->space) {}

    u64 address(int lane) const { return (base[lane] + offset) & address_bits; }

    __attribute__((always_inline)) u8* operator()(int lane) {
        u64 at = address(lane);
        if (at & (size - 1))
            throw fault(step, lane, "misaligned access to %d bytes at %#llx", int(size),
                        (unsigned long long)at);
        if (space == SHARED) return touch_shared(step, lane, at, size, access, reads);
        if (space == LOCAL) return touch_local(step, lane, at, size);
        if (at < known.start || at >= known.end || known.end - at < size) {
            if (space == GENERIC && at - SHARED_WINDOW <= ~0u)
                return touch_shared(step, lane, at - SHARED_WINDOW, size, access, reads);
            known = find_allocation(lane, at);
        }
        return (u8*)at;
    }

    Range find_allocation(int lane, u64 at) const;
};

Range Locator::find_allocation(int lane, u64 at) const {
    Launch& launch = step.launch;
    u64 low = 0, high = launch.allocation_count;
    while (low < high) {
        u64 middle = (low + high) / 2;
        if (launch.allocations[middle].end <= at) low = middle + 1;
        else high = middle;
    }
    if (low == launch.allocation_count || at < launch.allocations[low].start ||
        launch.allocations[low].end - at < size) {
        Fault found = fault(step, lane, "out-of-bounds access to %d bytes at %#llx", int(size),
                            (unsigned long long)at);
        found.address = at;
        throw found;
    }
    AllocationUse& use = launch.uses[low];
    bool writes = access == PLAIN_WRITE || access == ATOMIC_WRITE;
    if (writes) use.write_pc = step.pc;
    if (step.form->order == NONCOHERENT) use.noncoherent_pc = step.pc;
    if (use.write_pc != NONE && use.noncoherent_pc != NONE) {
        Fault found = fault(step, lane, "ld.global.nc of an allocation that this launch writes");
        found.other_pc = writes ? use.noncoherent_pc : use.write_pc;
        throw found;
    }
    return launch.allocations[low];
}

template <class T> T read(const u8* pointer) {
    T value;
    memcpy(&value, pointer, sizeof value);
    return value;
}

template <class T> bool overwrite(u8* pointer, T value) {
    bool changed = read<T>(pointer) != value;
    memcpy(pointer, &value, sizeof value);
    return changed;
}

template <class Visit> void in_random_order(Step& step, Visit visit) {
    u32 draw = step.launch.random.next();
    u32 stride = draw | 1, position = draw >> 5, flip = draw >> 10;
    for (Mask rest = step.mask; rest; position += stride) {
        int lane = (position ^ flip) % WARP_SIZE;
        if (!(rest & bit(lane))) continue;
        rest ^= bit(lane);
        visit(lane);
    }
}

// Nothing obliges a weak load to see a new value until its warp writes or synchronises.
// Returns where such values are kept if this load is a repeat. A warp that reads new data is not
// merely polling.
StaleLoad* find_repeat(Step& step, u64 first_address) {
    Warp& warp = step.warp;
    StaleLoad& stale = warp.stale[step.pc % 4];
    if (stale.pc != step.pc || stale.first_address != first_address) warp.polls = 0;
    else if (stale.version == warp.version) return &stale;
    stale.pc = step.pc;
    stale.first_address = first_address;
    stale.version = warp.version;
    stale.lanes = 0;
    return nullptr;
}

void return_stale_values(Step& step, StaleLoad& stale, const Row& addresses) {
    FOR_LANES(lane, step.mask) {
        bool repeated = stale.lanes & bit(lane) && stale.addresses[lane] == addresses[lane];
        for (int part = 0; part < step.form->count; part++) {
            u64 &loaded = (*step.out[part])[lane], &kept = stale.values[part][lane];
            if (repeated) step.warp.polls += loaded != kept, loaded = kept;
            else kept = loaded;
        }
        stale.addresses[lane] = addresses[lane];
    }
    stale.lanes |= step.mask;
    step.launch.repeats++;
}

template <class T> void load(Step& step) {
    const Form form = *step.form;
    bool strong = form.order >= RELAXED;
    Locator locate(step, strong ? ATOMIC_READ : PLAIN_READ, true);
    StaleLoad* stale = nullptr;
    Row addresses;
    if (strong) step.warp.polls++;
    else if (form.space == GLOBAL) stale = find_repeat(step, locate.address(lowest(step.mask)));
    if (stale) addresses = locate.base;  // The load may overwrite its own address register.
    if (form.order == ACQUIRE) step.warp.version++;
    FOR_LANES(lane, step.mask) {
        const u8* pointer = locate(lane);
        for (int part = 0; part < form.count; part++, pointer += sizeof(T))
            (*step.out[part])[lane] = extend(read<T>(pointer), sizeof(T), form.is_signed);
    }
    if (stale) return_stale_values(step, *stale, addresses);
}

template <class T> void load_parameter(Step& step) {
    const u8* pointer = step.launch.parameters + step.instruction->offset;
    for (int part = 0; part < step.form->count; part++, pointer += sizeof(T)) {
        u64 value = extend(read<T>(pointer), sizeof(T), step.form->is_signed);
        Row& out = *step.out[part];
        if (step.mask == ALL_LANES)
            for (u64& lane : out.lane) lane = value;
        else FOR_LANES(lane, step.mask) out[lane] = value;
    }
}

template <class T> void store(Step& step) {
    Locator locate(step, step.form->order >= RELAXED ? ATOMIC_WRITE : PLAIN_WRITE, false);
    int count = step.form->count;
    bool changed = false;
    in_random_order(step, [&](int lane) {
        u8* pointer = locate(lane);
        for (int part = 0; part < count; part++, pointer += sizeof(T))
            changed |= overwrite<T>(pointer, (*step.in[1 + part])[lane]);
    });
    step.launch.progressed |= changed;
    step.warp.version++;
}

u64 flush(u64 bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }

// A nonzero mode flushes single-precision subnormals, in global memory only.
template <class T> void atomic(Step& step) {
    const Form form = *step.form;
    Locator locate(step, ATOMIC_WRITE, true);
    const Row& replacement = *step.in[form.inputs - 1];
    in_random_order(step, [&](int lane) {
        u8* pointer = locate(lane);
        bool flushes = form.mode && u64(pointer) == locate.address(lane);
        T old[4];
        for (int part = 0; part < form.count; part++, pointer += sizeof(T)) {
            T operand = (*step.in[1 + part])[lane];
            old[part] = read<T>(pointer);
            T value = flushes ? flush(form.combine(flush(old[part]), flush(operand), 0))
                              : form.combine(old[part], operand, replacement[lane]);
            step.launch.progressed |= overwrite(pointer, value);
        }
        for (int part = 0; part < form.outputs; part++) (*step.out[part])[lane] = old[part];
    });
    step.warp.polls += form.outputs > 0;
    step.warp.version++;
}

void fence(Step& step) { step.warp.version++; }

template <class T> void publish_size(const char* suffix) {
    publish("ld", suffix, (void*)load<T>);
    publish("ld.param", suffix, (void*)load_parameter<T>);
    publish("st", suffix, (void*)store<T>);
    if constexpr (sizeof(T) > 1) publish("atom", suffix, (void*)atomic<T>);
}

template <class T = void> void combine(const char* name, Combine function) {
    publish(name, SUFFIX<T>, (void*)function);
}

template <class T> u64 add_floats(u64 a, u64 b, u64) {
    return to_bits(T(from_bits<T>(a) + from_bits<T>(b)));
}

template <class T> void publish_extremes() {
    combine<T>("combine.min", [](u64 a, u64 b, u64) { return T(a) < T(b) ? a : b; });
    combine<T>("combine.max", [](u64 a, u64 b, u64) { return T(a) > T(b) ? a : b; });
}

}  // namespace

void publish_accesses() {
    publish_size<u8>(".8"), publish_size<u16>(".16");
    publish_size<u32>(".32"), publish_size<u64>(".64");
    publish("fence", "", (void*)fence);
    publish_extremes<u32>(), publish_extremes<s32>();
    publish_extremes<u64>(), publish_extremes<s64>();
    combine("combine.add", [](u64 a, u64 b, u64) { return a + b; });
    combine("combine.and", [](u64 a, u64 b, u64) { return a & b; });
    combine("combine.or", [](u64 a, u64 b, u64) { return a | b; });
    combine("combine.xor", [](u64 a, u64 b, u64) { return a ^ b; });
    combine("combine.inc", [](u64 a, u64 b, u64) { return a >= b ? 0 : a + 1; });
    combine("combine.dec", [](u64 a, u64 b, u64) { return a == 0 || a > b ? b : a - 1; });
    combine("combine.exch", [](u64, u64 b, u64) { return b; });
    combine("combine.cas", [](u64 a, u64 b, u64 c) { return a == b ? c : a; });
    combine<Half>("combine.add", add_floats<Half>);
    combine<float>("combine.add", add_floats<float>);
    combine<double>("combine.add", add_floats<double>);
    combine("combine.add.f16x2", [](u64 a, u64 b, u64) {
        return add_floats<Half>(a, b, 0) | add_floats<Half>(a >> 16, b >> 16, 0) << 16;
    });
}

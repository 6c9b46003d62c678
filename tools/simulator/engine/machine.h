// The state of a simulated launch. Start here, then read scheduler.cpp.
//
// A register holds 64 bits per lane. The bits above its declared width are arbitrary, so whoever
// reads it truncates; a predicate is bit 0. Form, Instruction, Request and Fault mirror native.py.
#pragma once

#include <cstdint>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using Mask = u32;

constexpr int WARP_SIZE = 32;
constexpr Mask ALL_LANES = ~0u;
constexpr s32 NONE = -1;
constexpr u64 SHARED_WINDOW = 0x5aull << 56;  // Where generic addresses see shared memory.

#define FOR_LANES(lane, mask) \
    for (Mask rest_ = (mask), lane; rest_ && (lane = lowest(rest_), true); rest_ &= rest_ - 1)

inline int lowest(Mask mask) { return __builtin_ctz(mask); }
inline Mask bit(int lane) { return 1u << lane; }

struct Step;
struct Exchange;
using Handler = void (*)(Step&);
using Collective = void (*)(Step&, Exchange&);
using Combine = u64 (*)(u64 old, u64 operand, u64 replacement);

enum Flow : s32 { NEXT, BRANCH, UNIFORM_BRANCH, EXIT, SLEEP, BARRIER, COLLECTIVE };
enum Space : s32 { GLOBAL, SHARED, GENERIC, LOCAL };
enum Order : s32 { WEAK, NONCOHERENT, RELAXED, ACQUIRE };
enum Special : s32 {
    SINK, TID, NTID, CTAID, NCTAID, LANEID,
    LANEMASK_EQ, LANEMASK_LT, LANEMASK_LE, LANEMASK_GT, LANEMASK_GE, SPECIALS
};

// What all instructions with one opcode have in common.
struct Form {
    void* handler;  // A Collective if the flow says so, else a Handler.
    Combine combine;
    Flow flow;
    s32 outputs, inputs;
    s32 size, is_signed;  // Of one element in memory, or of the result of a conversion.
    s32 source_size, source_is_signed;
    s32 count;  // Elements in a vector.
    Space space;
    Order order;
    s32 mode;  // The handler says what this selects.
    s32 saturate;
};

struct Instruction {
    s32 form;
    s32 guard;         // Twice the register, plus one if negated; or NONE.
    s32 offset;        // Of an address, or the target of a branch.
    s32 flag;          // The address register has 32 bits, or the predicate operand is negated.
    s32 operands[10];  // Outputs, then inputs. Constant k is ~k.
};

struct Range {
    u64 start, end;
};

struct Request {
    const Form* forms;
    const Instruction* code;
    const u64* constants;
    const u8* parameters;
    const Range* allocations;  // Sorted.
    const Range* variables;    // In shared memory; sorted.
    const Range* locals;       // In each thread's local memory; sorted.
    u64* counts;               // Lanes that executed each form.
    u64 constant_count, register_count, allocation_count, variable_count, local_count;
    u64 poison;   // The byte that local memory starts with.
    u64 granule;  // No access to shared memory is smaller than this power of two.
    u64 blocks, threads, resident, seed;
};

struct Fault {
    u64 address;  // Of global memory that Python should describe, or 0.
    s32 pc, block, thread;
    s32 operand;   // The position of an unwritten register, or NONE.
    s32 other_pc;  // A second instruction that is involved, or NONE.
    char message[200];
};

struct Row {
    u64 lane[WARP_SIZE];
    u64& operator[](int index) { return lane[index]; }
    u64 operator[](int index) const { return lane[index]; }
};

// Lanes of one warp that are ready to run the same instruction together.
struct Group {
    s32 pc;
    Mask mask;
};

// What a weak global load returned when a warp began to repeat it.
struct StaleLoad {
    s32 pc = NONE;
    u64 version, first_address;
    Mask lanes;
    Row addresses, values[4];
};

struct Block;

// Each live lane is in one group, or waits at a collective, or waits at the block's barrier.
struct Warp {
    Block* block;
    int index;
    Row* registers;
    Mask* written;  // Per register, the lanes that have given it a value.
    Mask live, at_collective, at_barrier;
    int group_count;
    Group groups[WARP_SIZE];
    s32 waiting_pc[WARP_SIZE];
    Mask members[WARP_SIZE];  // The member mask that a lane waits with.
    u32 laps[WARP_SIZE];      // A hash of the backward branches taken since the last barrier.
    u32 polls;                // Looks at memory that others could change; see scheduler.cpp.
    u64 version = 0;          // Changes whenever the warp must forget its stale loads.
    StaleLoad stale[4];
    std::vector<u8> local;  // The local memory of one lane after another.
    u32 clock = 0;          // Counts warp barriers.
    // Lane a is ordered after what lane b did while the clock was below ordered[a][b].
    u32 ordered[WARP_SIZE][WARP_SIZE] = {};
};

enum Access { PLAIN_READ, PLAIN_WRITE, ATOMIC_READ, ATOMIC_WRITE };

// Who made one kind of access to a granule since the last block barrier.
struct Visitors {
    Mask lanes;  // Of `warp`, which came last, at `clock` and `pc`.
    u32 clock;
    s32 pc, stranger_pc;
    s16 warp, stranger;  // The stranger is a thread of any other warp, or NONE.
};

struct Granule {
    u32 epoch;  // `accesses` counts only while this is the block's epoch.
    u32 writer;  // The serial number of the last block that wrote here.
    u8 accesses;
    bool in_bounds;
    Visitors visitors[4];
};

// A place where one block after another runs.
struct Block {
    int index;
    u32 serial = 0, epoch = 0;
    int live, arrived;
    s32 barrier_pc;
    Warp* warps;
    std::vector<u8> shared;
    std::vector<Granule> granules;
};

struct Random {
    u64 state;

    u32 next() {
        state = state * 6364136223846793005ull + 1442695040888963407ull;
        u64 mixed = (state ^ state >> 29) * 0xbf58476d1ce4e5b9ull;
        return mixed >> 32;
    }
    u32 below(u32 limit) { return u64(next()) * limit >> 32; }
};

struct AllocationUse {
    s32 write_pc = NONE, noncoherent_pc = NONE;
};

struct Launch : Request {
    Random random;
    std::vector<Row> constant_rows;
    std::vector<AllocationUse> uses;
    int granule_shift;
    bool progressed;  // Memory has changed or a thread has exited.
    u64 repeats;      // Of weak loads, since the last progress.
};

// One instruction being executed by the lanes in `mask`.
struct Step {
    Launch& launch;
    Warp& warp;
    s32 pc;
    Mask mask;
    const Instruction* instruction;
    const Form* form;
    Row* out[4];
    const Row* in[5];

    const Row& row(s32 operand) const {
        return operand < 0 ? launch.constant_rows[~operand] : warp.registers[operand];
    }
    Mask written(s32 operand) const { return operand < 0 ? ALL_LANES : warp.written[operand]; }
};

// scheduler.cpp
Fault fault(const Step& step, int lane, const char* format, ...)
    __attribute__((format(printf, 3, 4)));
[[noreturn]] void fail_unwritten(const Step& step, int lane, s32 operand);
void make_ready(Warp& warp, s32 pc, Mask mask);

// collectives.cpp
void arrive_at_collective(Step& step);
void release_collectives(Launch& launch, Warp& warp);

// shared.cpp
void lay_out_shared(const Launch& launch, Block& block);
u8* touch_shared(Step& step, int lane, u64 address, u32 size, Access access, bool reads);
void order_lanes(Warp& warp, Mask lanes);

// local.cpp
void poison_local(const Launch& launch, Warp& warp);
u8* touch_local(Step& step, int lane, u64 address, u32 size);

// registry.cpp: opcodes.py finds functions by `name` followed by `suffix`.
void publish(const char* name, const char* suffix, void* function);
void publish_arithmetic();
void publish_conversions();
void publish_accesses();
void publish_collectives();

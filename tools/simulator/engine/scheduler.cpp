// Runs a launch: picks a warp, picks lanes of it, and interprets a time slice. See `run_launch`.
//
// Most slices run a warp's earliest lanes first and merge groups that meet, which keeps divergent
// code fast. The others let one random group stray ahead, so nothing can rely on reconvergence.
#include <cfenv>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "machine.h"

namespace {

// These count warp instructions without progress. A launch is livelocked at a check if every ready
// warp has been polling since the first check, or else at a limit that allows long computations.
constexpr u64 CHECK_INTERVAL = 1 << 21;
constexpr u64 IDLE_LIMIT = 1 << 27;
constexpr u32 POLLS_OF_A_SPIN = 64;
// A repeated weak load may be a spin, or merely an invariant that was left in a loop.
constexpr u64 REPEAT_LIMIT = 1 << 22;
// An endless loop can also keep changing memory. This many instructions must end a block.
constexpr u64 BLOCK_LIMIT = 1 << 30;

Mask true_lanes(const Row& predicate) {
    u64 mask = 0;
    for (u64 lane = 0; lane < WARP_SIZE; lane++) mask |= (predicate[lane] & 1) << lane;
    return mask;
}

Mask apply_guard(Step& step, Mask lanes) {
    s32 guard = step.instruction->guard;
    if (Mask missing = lanes & ~step.warp.written[guard / 2])
        throw fault(step, lowest(missing), "read of a guard register that this lane never wrote");
    return lanes & (true_lanes(step.warp.registers[guard / 2]) ^ -Mask(guard & 1));
}

void execute(Step& step) {
    const Form& form = *step.form;
    const s32* operands = step.instruction->operands;
    for (int input = 0; input < form.inputs; input++) {
        s32 operand = operands[form.outputs + input];
        if (Mask missing = step.mask & ~step.written(operand))
            fail_unwritten(step, lowest(missing), form.outputs + input);
        step.in[input] = &step.row(operand);
    }
    for (int output = 0; output < form.outputs; output++) {
        step.out[output] = &step.warp.registers[operands[output]];
        step.warp.written[operands[output]] |= step.mask;
    }
    Handler(form.handler)(step);
}

// A group can hold lanes from different iterations of a loop, and those may disagree.
void check_uniform(const Step& step, Mask staying) {
    FOR_LANES(taker, step.mask)
        FOR_LANES(lane, staying)
            if (step.warp.laps[lane] == step.warp.laps[taker])
                throw fault(step, lane, "bra.uni is not uniform: lane %d takes it and lane %d "
                            "does not", taker, lane);
}

void take_branch(Step& step, Mask staying) {
    Warp& warp = step.warp;
    if (staying && step.form->flow == UNIFORM_BRANCH) check_uniform(step, staying);
    if (step.instruction->offset <= step.pc && step.mask != warp.live)
        FOR_LANES(lane, step.mask) warp.laps[lane] = warp.laps[lane] * 0x01000193 + step.pc + 1;
}

int warps_per_block(const Launch& launch) { return (launch.threads + WARP_SIZE - 1) / WARP_SIZE; }

void release_barrier(const Launch& launch, Block& block) {
    if (block.arrived == 0 || block.arrived < block.live) return;
    block.arrived = 0;
    block.epoch++;
    for (int index = 0; index < warps_per_block(launch); index++) {
        Warp& warp = block.warps[index];
        make_ready(warp, block.barrier_pc + 1, warp.at_barrier);
        warp.at_barrier = 0;
        warp.version++;
        for (u32& laps : warp.laps) laps = 0;
    }
}

void arrive_at_barrier(Step& step) {
    Block& block = *step.warp.block;
    if (block.arrived && block.barrier_pc != step.pc) {
        Fault found = fault(step, lowest(step.mask), "a block is split over different barriers");
        found.other_pc = block.barrier_pc;
        throw found;
    }
    block.barrier_pc = step.pc;
    block.arrived += __builtin_popcount(step.mask);
    step.warp.at_barrier |= step.mask;
    release_barrier(step.launch, block);
}

void exit_lanes(Step& step) {
    step.warp.live &= ~step.mask;
    step.warp.block->live -= __builtin_popcount(step.mask);
    step.launch.progressed = true;
    release_collectives(step.launch, step.warp);
    release_barrier(step.launch, *step.warp.block);
}

// Runs a group until it splits, waits, reaches `stop` or spends the budget.
// Returns what is left of the budget, negated if the warp gives up the rest of its slice.
int run_group(Launch& launch, Warp& warp, Group group, s32 stop, int budget) {
    Step step{launch, warp, group.pc};
    while (budget > 0 && step.pc < stop) {
        budget--;
        const Instruction& instruction = *(step.instruction = &launch.code[step.pc]);
        Flow flow = (step.form = &launch.forms[instruction.form])->flow;
        step.mask = instruction.guard == NONE ? group.mask : apply_guard(step, group.mask);
        launch.counts[instruction.form] += __builtin_popcount(step.mask);
        if (flow == NEXT || !step.mask) {
            if (step.mask) execute(step);
            step.pc++;
            continue;
        }
        Mask staying = group.mask & ~step.mask;
        if (flow == BRANCH || flow == UNIFORM_BRANCH) {
            take_branch(step, staying);
            if (!staying) {
                step.pc = instruction.offset;
                continue;
            }
            make_ready(warp, instruction.offset, step.mask);
        } else if (flow == SLEEP) {
            execute(step);
            warp.polls++;
            make_ready(warp, step.pc + 1, group.mask);
            return -budget;
        } else if (flow == COLLECTIVE) {
            arrive_at_collective(step);
        } else if (flow == BARRIER) {
            arrive_at_barrier(step);
        } else {
            exit_lanes(step);
        }
        make_ready(warp, step.pc + 1, staying);
        return budget;
    }
    make_ready(warp, step.pc, group.mask);
    return budget;
}

Group take_group(Warp& warp, int index) {
    Group group = warp.groups[index];
    warp.groups[index] = warp.groups[--warp.group_count];
    return group;
}

// Takes every ready lane at the lowest address, and lowers `stop` to where the next ones are.
Group take_earliest(Warp& warp, s32& stop) {
    Group earliest{INT32_MAX, 0};
    for (int index = 0; index < warp.group_count; index++)
        if (warp.groups[index].pc < earliest.pc) earliest.pc = warp.groups[index].pc;
    for (int index = warp.group_count - 1; index >= 0; index--) {
        if (warp.groups[index].pc == earliest.pc) earliest.mask |= take_group(warp, index).mask;
        else if (warp.groups[index].pc < stop) stop = warp.groups[index].pc;
    }
    return earliest;
}

// Returns how many instructions ran.
int run_slice(Launch& launch, Warp& warp) {
    Random& random = launch.random;
    int length = 1 + random.below(random.below(64) ? 1 << random.below(9) : 4096);
    bool stray = random.below(4) == 0;
    int budget = length;
    while (budget > 0 && warp.group_count) {
        s32 stop = INT32_MAX;
        Group group = stray ? take_group(warp, random.below(warp.group_count))
                            : take_earliest(warp, stop);
        budget = run_group(launch, warp, group, stop, budget);
    }
    return length - abs(budget);
}

void start_warp(const Launch& launch, Warp& warp) {
    int lanes = launch.threads - warp.index * WARP_SIZE;
    warp.live = lanes < WARP_SIZE ? bit(lanes) - 1 : ALL_LANES;
    warp.at_collective = warp.at_barrier = warp.group_count = warp.polls = 0;
    warp.version++;
    make_ready(warp, 0, warp.live);
    poison_local(launch, warp);
    for (u64 index = 0; index < launch.register_count; index++) warp.written[index] = 0;
    for (int index = TID; index < SPECIALS; index++) warp.written[index] = ALL_LANES;
    for (u32& laps : warp.laps) laps = 0;
    for (u64& lane : warp.registers[CTAID].lane) lane = warp.block->index;
}

void set_fixed_registers(const Launch& launch, Warp& warp) {
    Row* registers = warp.registers;
    for (int lane = 0; lane < WARP_SIZE; lane++) {
        Mask below = bit(lane) - 1;
        registers[TID][lane] = warp.index * WARP_SIZE + lane;
        registers[NTID][lane] = launch.threads;
        registers[NCTAID][lane] = launch.blocks;
        registers[LANEID][lane] = lane;
        registers[LANEMASK_EQ][lane] = bit(lane);
        registers[LANEMASK_LT][lane] = below;
        registers[LANEMASK_LE][lane] = below | bit(lane);
        registers[LANEMASK_GT][lane] = ~(below | bit(lane));
        registers[LANEMASK_GE][lane] = ~below;
    }
}

class Scheduler {
  public:
    explicit Scheduler(const Request& request);
    ~Scheduler() { free(registers); }
    void run();

  private:
    void start_block(Block& block);
    void check_deadlock(Block& block);
    void check_livelock();
    Fault livelock(Warp& warp, u64 instructions, const char* symptom);

    Launch launch;
    std::vector<Block> blocks;
    std::vector<Warp> warps;
    std::vector<Mask> written;
    std::vector<u32> pending;  // Blocks that have not started.
    Row* registers = nullptr;
    u64 idle = 0, next_check = CHECK_INTERVAL, since_block_ended = 0;
};

Scheduler::Scheduler(const Request& request) : launch{request, {request.seed}} {
    launch.granule_shift = lowest(launch.granule);
    launch.uses.resize(launch.allocation_count);
    launch.constant_rows.resize(launch.constant_count);
    for (u64 index = 0; index < launch.constant_count; index++)
        for (u64& lane : launch.constant_rows[index].lane) lane = launch.constants[index];
    pending.resize(launch.blocks);
    for (u32 index = 0; index < launch.blocks; index++) pending[index] = index;
    blocks.resize(launch.resident < launch.blocks ? launch.resident : launch.blocks);
    warps.resize(blocks.size() * warps_per_block(launch));
    written.resize(warps.size() * launch.register_count);
    registers = (Row*)aligned_alloc(64, written.size() * sizeof(Row));
    if (!registers) throw std::bad_alloc();
    for (u64 index = 0; index < warps.size(); index++) {
        Warp& warp = warps[index];
        warp.block = &blocks[index / warps_per_block(launch)];
        warp.index = index % warps_per_block(launch);
        warp.registers = registers + index * launch.register_count;
        warp.written = &written[index * launch.register_count];
        if (warp.index == 0) warp.block->warps = &warp;
        set_fixed_registers(launch, warp);
    }
}

void Scheduler::start_block(Block& block) {
    u32& chosen = pending[launch.random.below(pending.size())];
    block.index = chosen;
    chosen = pending.back();
    pending.pop_back();
    block.serial++, block.epoch++;
    block.live = launch.threads;
    block.arrived = 0;
    for (int index = 0; index < warps_per_block(launch); index++)
        start_warp(launch, block.warps[index]);
}

// A block whose threads all wait for each other is stuck whatever the other blocks do.
void Scheduler::check_deadlock(Block& block) {
    Warp* stuck = nullptr;
    for (int index = 0; index < warps_per_block(launch); index++) {
        if (block.warps[index].group_count) return;
        if (block.warps[index].at_collective) stuck = &block.warps[index];
    }
    int lane = lowest(stuck->at_collective);
    Fault found = fault(Step{launch, *stuck, stuck->waiting_pc[lane]}, lane,
                        "deadlock: not every lane of member mask %#010x arrives with this mask "
                        "and opcode", stuck->members[lane]);
    if (stuck->at_barrier) found.other_pc = block.barrier_pc;
    throw found;
}

void Scheduler::check_livelock() {
    bool all_spin = true, first_check = next_check == CHECK_INTERVAL;
    Warp* culprit = nullptr;
    for (Warp& warp : warps) {
        if (first_check) warp.polls = 0;
        if (warp.group_count) culprit = &warp, all_spin &= warp.polls >= POLLS_OF_A_SPIN;
    }
    next_check += CHECK_INTERVAL;
    if (all_spin || idle >= IDLE_LIMIT || launch.repeats >= REPEAT_LIMIT)
        throw livelock(*culprit, idle, "changed no memory and ended no thread");
}

Fault Scheduler::livelock(Warp& warp, u64 instructions, const char* symptom) {
    return fault(Step{launch, warp, warp.groups[0].pc}, lowest(warp.groups[0].mask),
                 "livelock: %llu warp instructions %s, with %zu blocks yet to start",
                 (unsigned long long)instructions, symptom, pending.size());
}

void Scheduler::run() {
    for (Block& block : blocks) lay_out_shared(launch, block), start_block(block);
    for (u64 running = blocks.size(); running;) {
        Warp& warp = warps[launch.random.below(warps.size())];
        if (!warp.group_count) continue;
        launch.progressed = false;
        int executed = run_slice(launch, warp);
        idle += executed;
        if (launch.progressed) idle = launch.repeats = 0, next_check = CHECK_INTERVAL;
        Block& block = *warp.block;
        since_block_ended = block.live ? since_block_ended + executed : 0;
        if (since_block_ended > BLOCK_LIMIT && warp.group_count)
            throw livelock(warp, since_block_ended, "ended no block");
        if (block.live && !warp.group_count) check_deadlock(block);
        else if (!block.live && pending.empty()) running--;
        else if (!block.live) start_block(block);
        if (idle >= next_check) check_livelock();
    }
}

}  // namespace

Fault fault(const Step& step, int lane, const char* format, ...) {
    Fault found{0, step.pc, step.warp.block->index, step.warp.index * WARP_SIZE + lane, NONE, NONE};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(found.message, sizeof found.message, format, arguments);
    va_end(arguments);
    return found;
}

void fail_unwritten(const Step& step, int lane, s32 operand) {
    Fault found = fault(step, lane, "read of a register that this lane never wrote");
    found.operand = operand;
    throw found;
}

void make_ready(Warp& warp, s32 pc, Mask mask) {
    if (mask) warp.groups[warp.group_count++] = {pc, mask};
}

enum Outcome { FINISHED, FAULTED, OUT_OF_MEMORY };

extern "C" __attribute__((visibility("default"))) Outcome run_launch(const Request* request,
                                                                     Fault* found) {
    // The calling thread may have been told to flush subnormals.
    fenv_t environment;
    fegetenv(&environment);
    fesetenv(FE_DFL_ENV);
    Outcome outcome = FINISHED;
    try {
        Scheduler(*request).run();
    } catch (const Fault& thrown) {
        *found = thrown;
        outcome = FAULTED;
    } catch (const std::bad_alloc&) {
        outcome = OUT_OF_MEMORY;
    }
    fesetenv(&environment);
    return outcome;
}

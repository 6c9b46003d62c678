// shfl, vote, match, redux and bar.warp.sync.
//
// A lane waits until every live lane of its member mask waits with the same mask and opcode. As
// the ISA allows, they need not be at the same instruction. The mask is the last input.
#include "numbers.h"

// The operands of the lanes that have met, gathered from their instructions.
struct Exchange {
    Row in[3], out;
    Mask has_value;  // Lanes that have written their first input.
    Mask predicate;  // The second output.
};

namespace {

enum Shuffle { INDEX, UP, DOWN, BUTTERFLY };
enum Vote { BALLOT, ANY, ALL, UNIFORM };

void shuffle(Step& step, Exchange& exchange) {
    FOR_LANES(own, step.mask) {
        int lane = own, distance = exchange.in[1][lane] & 31;
        int clamp = exchange.in[2][lane] & 31, segment = exchange.in[2][lane] >> 8 & 31;
        int first = lane & segment, limit = first | (clamp & ~segment);
        int mode = step.form->mode;
        int source = mode == UP          ? lane - distance
                     : mode == DOWN      ? lane + distance
                     : mode == BUTTERFLY ? lane ^ distance
                                         : first | (distance & ~segment);
        if (mode == UP ? source >= limit : source <= limit) exchange.predicate |= bit(lane);
        else source = lane;
        if (!(step.mask & bit(source)))
            throw fault(step, lane, "shfl from lane %d, which is outside the member mask or has "
                        "exited", source);
        if (!(exchange.has_value & bit(source)))
            throw fault(step, lane, "shfl from lane %d, which never wrote the register", source);
        exchange.out[lane] = exchange.in[0][source];
    }
}

void broadcast(Exchange& exchange, u64 value) {
    for (u64& lane : exchange.out.lane) lane = value;
}

void vote(Step& step, Exchange& exchange) {
    Mask ballot = 0;
    FOR_LANES(lane, step.mask) ballot |= (exchange.in[0][lane] & 1) << lane;
    bool any = ballot != 0, all = ballot == step.mask;
    switch (step.form->mode) {
        case BALLOT: return broadcast(exchange, ballot);
        case ANY: return broadcast(exchange, any);
        case ALL: return broadcast(exchange, all);
        case UNIFORM: return broadcast(exchange, all || !any);
    }
}

Mask peers_of(int lane, Mask among, const Step& step, const Row& values) {
    u64 significant = low_bits(8 * step.form->size), value = values[lane];
    Mask peers = 0;
    for (u64 other = 0; other < WARP_SIZE; other++)
        peers |= u64(((values[other] ^ value) & significant) == 0) << other;
    return peers & among;
}

void match_any(Step& step, Exchange& exchange) {
    for (Mask rest = step.mask; rest;) {
        Mask peers = peers_of(lowest(rest), rest, step, exchange.in[0]);
        FOR_LANES(lane, peers) exchange.out[lane] = peers;
        rest ^= peers;
    }
}

void match_all(Step& step, Exchange& exchange) {
    bool agree = peers_of(lowest(step.mask), step.mask, step, exchange.in[0]) == step.mask;
    exchange.predicate = agree ? step.mask : 0;
    broadcast(exchange, exchange.predicate);
}

void reduce(Step& step, Exchange& exchange) {
    u64 total = exchange.in[0][lowest(step.mask)];
    FOR_LANES(lane, step.mask & (step.mask - 1))
        total = step.form->combine(total, exchange.in[0][lane], 0);
    broadcast(exchange, total);
}

void warp_barrier(Step& step, Exchange&) {
    order_lanes(step.warp, step.mask);
    step.warp.version++;
}

void copy_lanes(Row& to, const Row& from, Mask lanes) {
    if (lanes == ALL_LANES) to = from;
    else FOR_LANES(lane, lanes) to[lane] = from[lane];
}

void gather(const Step& step, Group group, Exchange& exchange) {
    const Instruction& instruction = step.launch.code[group.pc];
    const s32* inputs = instruction.operands + step.form->outputs;
    for (int input = 0; input < step.form->inputs - 1; input++)
        copy_lanes(exchange.in[input], step.row(inputs[input]), group.mask);
    if (instruction.flag) FOR_LANES(lane, group.mask) exchange.in[0][lane] ^= 1;
    exchange.has_value |= step.written(inputs[0]) & group.mask;
}

void scatter(Step& step, Group group, const Exchange& exchange) {
    Warp& warp = step.warp;
    const s32* outputs = step.launch.code[group.pc].operands;
    if (step.form->outputs > 0) copy_lanes(warp.registers[outputs[0]], exchange.out, group.mask);
    if (step.form->outputs > 1 && outputs[1] != SINK)
        FOR_LANES(lane, group.mask) warp.registers[outputs[1]][lane] = exchange.predicate >> lane;
    for (int output = 0; output < step.form->outputs; output++)
        warp.written[outputs[output]] |= group.mask;
    make_ready(warp, group.pc + 1, group.mask);
}

void complete(Step& step, const Group* groups, int count) {
    Exchange exchange;
    exchange.has_value = exchange.predicate = 0;
    for (int index = 0; index < count; index++) gather(step, groups[index], exchange);
    Collective(step.form->handler)(step, exchange);
    for (int index = 0; index < count; index++) scatter(step, groups[index], exchange);
}

void complete_waiting(Launch& launch, Warp& warp, Mask lanes) {
    Group groups[WARP_SIZE];
    int count = 0;
    for (Mask rest = lanes; rest; rest ^= groups[count++].mask) {
        groups[count] = {warp.waiting_pc[lowest(rest)], 0};
        FOR_LANES(lane, rest)
            if (warp.waiting_pc[lane] == groups[count].pc) groups[count].mask |= bit(lane);
    }
    const Instruction& instruction = launch.code[groups[0].pc];
    Step step{launch, warp, groups[0].pc, lanes, &instruction, &launch.forms[instruction.form]};
    warp.at_collective &= ~lanes;
    complete(step, groups, count);
}

}  // namespace

void arrive_at_collective(Step& step) {
    Warp& warp = step.warp;
    const Form& form = *step.form;
    const s32* inputs = step.instruction->operands + form.outputs;
    // A lane need not have a value to shuffle unless some lane asks for it.
    for (int input = form.handler == shuffle; input < form.inputs; input++)
        if (Mask missing = step.mask & ~step.written(inputs[input]))
            fail_unwritten(step, lowest(missing), form.outputs + input);
    s32 operand = inputs[form.inputs - 1];
    const Row& members = step.row(operand);
    if (operand < 0 && (members[0] & warp.live) == step.mask) {
        Group group{step.pc, step.mask};
        return complete(step, &group, 1);
    }
    FOR_LANES(lane, step.mask) {
        if (!(members[lane] & bit(lane)))
            throw fault(step, lane, "the caller is outside its member mask %#010x",
                        Mask(members[lane]));
        warp.members[lane] = members[lane];
        warp.waiting_pc[lane] = step.pc;
    }
    warp.at_collective |= step.mask;
    release_collectives(step.launch, warp);
}

void release_collectives(Launch& launch, Warp& warp) {
    auto form_of = [&](int lane) { return launch.code[warp.waiting_pc[lane]].form; };
    for (Mask rest = warp.at_collective; rest;) {
        int first = lowest(rest);
        Mask needed = warp.members[first] & warp.live, present = 0;
        FOR_LANES(lane, needed & rest)
            if (warp.members[lane] == warp.members[first] && form_of(lane) == form_of(first))
                present |= bit(lane);
        rest &= ~present;
        if (present == needed) complete_waiting(launch, warp, present);
    }
}

void publish_collectives() {
    publish("shfl", "", (void*)shuffle);
    publish("vote", "", (void*)vote);
    publish("match.any", "", (void*)match_any);
    publish("match.all", "", (void*)match_all);
    publish("redux", "", (void*)reduce);
    publish("bar.warp", "", (void*)warp_barrier);
}

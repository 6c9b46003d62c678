// Between register bits and numbers, and the loop that applies a function to each lane.
#pragma once

#include <math.h>

#include <type_traits>

#include "machine.h"

template <class T> constexpr int WIDTH = 8 * sizeof(T);

inline u64 low_bits(int count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

inline u64 extend(u64 bits, int size, bool is_signed) {
    u64 sign = u64(is_signed) << (8 * size - 1);
    return ((bits & ~0ull >> (64 - 8 * size)) ^ sign) - sign;
}

// An IEEE binary16 number. Every one of them is exact as a double.
struct Half {
    u16 bits;

    Half() = default;
    explicit Half(double value) {
        u16 sign = signbit(value) ? 0x8000 : 0;
        double size = fabs(value);
        if (value != value) {
            bits = 0x7fff;
        } else if (size >= 65520) {
            bits = sign | 0x7c00;
        } else {
            // A significand that rounds up to 2048 carries into the exponent.
            int exponent = size < 0x1p-14 ? -14 : ilogb(size);
            bits = sign | (((exponent + 14) << 10) + int(rint(ldexp(size, 10 - exponent))));
        }
    }
    operator double() const {
        int exponent = bits >> 10 & 31, fraction = bits & 1023;
        double size = exponent == 31  ? (fraction ? NAN : INFINITY)
                      : exponent == 0 ? fraction * 0x1p-24
                                      : (fraction + 1024) * 0x1p-25 * (1 << exponent);
        return bits & 0x8000 ? -size : size;
    }
};

template <class T> T from_bits(u64 bits) {
    if constexpr (std::is_same_v<T, Half>) return __builtin_bit_cast(Half, u16(bits));
    else if constexpr (std::is_same_v<T, float>) return __builtin_bit_cast(float, u32(bits));
    else if constexpr (std::is_same_v<T, double>) return __builtin_bit_cast(double, bits);
    else return T(bits);
}

// Single precision has one NaN result; double precision keeps payloads.
template <class T> u64 to_bits(T value) {
    if constexpr (std::is_same_v<T, Half>) return value.bits;
    else if constexpr (std::is_same_v<T, float>)
        return value != value ? 0x7fffffff : __builtin_bit_cast(u32, value);
    else if constexpr (std::is_same_v<T, double>) return __builtin_bit_cast(u64, value);
    else return u64(value);
}

template <class T> constexpr const char* SUFFIX = "";
template <> inline constexpr const char* SUFFIX<u16> = ".u16";
template <> inline constexpr const char* SUFFIX<u32> = ".u32";
template <> inline constexpr const char* SUFFIX<u64> = ".u64";
template <> inline constexpr const char* SUFFIX<s16> = ".s16";
template <> inline constexpr const char* SUFFIX<s32> = ".s32";
template <> inline constexpr const char* SUFFIX<s64> = ".s64";
template <> inline constexpr const char* SUFFIX<Half> = ".f16";
template <> inline constexpr const char* SUFFIX<float> = ".f32";
template <> inline constexpr const char* SUFFIX<double> = ".f64";

// Sets the first output to `compute(lane)`, which may read no other lane.
template <class Compute>
__attribute__((always_inline)) inline void assign(Step& step, Compute compute) {
    Row& out = *step.out[0];
    if (step.mask == ALL_LANES) {
#pragma GCC ivdep
        for (int lane = 0; lane < WARP_SIZE; lane++) out[lane] = to_bits(compute(lane));
    } else {
        FOR_LANES(lane, step.mask) out[lane] = to_bits(compute(lane));
    }
}

template <class Function, class A, class B = void, class C = void, class D = void>
void lanewise(Step& step) {
    const Row *a = step.in[0], *b = step.in[1], *c = step.in[2], *d = step.in[3];
    assign(step, [=](int lane) {
        A first = from_bits<A>((*a)[lane]);
        if constexpr (std::is_void_v<B>) return Function{}(first);
        else if constexpr (std::is_void_v<C>) return Function{}(first, from_bits<B>((*b)[lane]));
        else if constexpr (std::is_void_v<D>)
            return Function{}(first, from_bits<B>((*b)[lane]), from_bits<C>((*c)[lane]));
        else
            return Function{}(first, from_bits<B>((*b)[lane]), from_bits<C>((*c)[lane]),
                              from_bits<D>((*d)[lane]));
    });
}

template <class Function, class Result, class... Inputs>
Handler handler_of(Result (Function::*)(Inputs...) const) {
    return lanewise<Function, Inputs...>;
}

// Publishes a lambda over one lane's inputs as an instruction, with the suffix of T.
template <class T = void, class Function> void define(const char* name, Function) {
    publish(name, SUFFIX<T>, (void*)handler_of(&Function::operator()));
}

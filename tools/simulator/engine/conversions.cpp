// cvt. An integer result is extended by its own type, since its register may be wider.
#include "numbers.h"

namespace {

enum Rounding { KEEP, NEAREST, TO_ZERO, DOWN, UP };  // The mode of a conversion from a float.

double round_to_integer(double value, s32 rounding) {
    switch (rounding) {
        case NEAREST: return rint(value);
        case TO_ZERO: return trunc(value);
        case DOWN: return floor(value);
        case UP: return ceil(value);
        default: return value;
    }
}

double clamp_to_unit(double value) { return value > 1 ? 1 : value > 0 ? value : 0; }

u64 largest(const Form& form) { return low_bits(8 * form.size - form.is_signed); }
s64 smallest(const Form& form) { return form.is_signed ? ~largest(form) : 0; }

void integer_from_integer(Step& step) {
    const Form form = *step.form;
    const Row& source = *step.in[0];
    auto read = [&](int lane) {
        return extend(source[lane], form.source_size, form.source_is_signed);
    };
    auto wrap = [&](int lane) { return extend(read(lane), form.size, form.is_signed); };
    if (!form.saturate) return assign(step, wrap);
    FOR_LANES(lane, step.mask) {
        u64 value = read(lane);
        if (form.source_is_signed && s64(value) < 0)
            (*step.out[0])[lane] = s64(value) < smallest(form) ? smallest(form) : value;
        else (*step.out[0])[lane] = value > largest(form) ? largest(form) : value;
    }
}

template <class From> void integer_from_float(Step& step) {
    const Form form = *step.form;
    u64 top_bit = extend(1ull << (8 * form.size - 1), form.size, form.is_signed);
    u64 from_nan = sizeof(From) == 8 || form.size == 8 ? top_bit : 0;
    double low = double(smallest(form)), high = double(largest(form));
    FOR_LANES(lane, step.mask) {
        double value = round_to_integer(from_bits<From>((*step.in[0])[lane]), form.mode);
        (*step.out[0])[lane] = value != value ? from_nan
                               : value <= low  ? smallest(form)
                               : value >= high ? largest(form)
                               : value < 0     ? u64(s64(value))
                                               : u64(value);
    }
}

// An integer that a double would round is infinite as a half, so nothing rounds twice.
template <class To> void float_from_integer(Step& step) {
    const Form form = *step.form;
    FOR_LANES(lane, step.mask) {
        u64 bits = extend((*step.in[0])[lane], form.source_size, form.source_is_signed);
        To value = form.source_is_signed ? To(s64(bits)) : To(bits);
        (*step.out[0])[lane] = to_bits(form.saturate ? To(clamp_to_unit(value)) : value);
    }
}

template <class To, class From> void float_from_float(Step& step) {
    const Form form = *step.form;
    FOR_LANES(lane, step.mask) {
        double value = round_to_integer(from_bits<From>((*step.in[0])[lane]), form.mode);
        (*step.out[0])[lane] = to_bits(To(form.saturate ? clamp_to_unit(value) : value));
    }
}

template <class T> void publish_float(const char* name) {
    publish("cvt.integer", SUFFIX<T>, (void*)integer_from_float<T>);
    publish(name, ".integer", (void*)float_from_integer<T>);
    publish(name, ".f16", (void*)float_from_float<T, Half>);
    publish(name, ".f32", (void*)float_from_float<T, float>);
    publish(name, ".f64", (void*)float_from_float<T, double>);
}

}  // namespace

void publish_conversions() {
    publish("cvt.integer", ".integer", (void*)integer_from_integer);
    publish_float<Half>("cvt.f16");
    publish_float<float>("cvt.f32");
    publish_float<double>("cvt.f64");
}

// Float32 arithmetic that rounds once, to nearest even, on any GPU.
//
// WGSL lets a device round either way, fuse and reorder operations, and divide to within 2.5 units
// in the last place. These functions therefore operate on the bits, and use float instructions only
// for exactly representable results. Denormal results are zero.

const SIGN_BIT = vec4(0x80000000u);
// A normal number is its significand times 2^(exponent - BIAS).
const BIAS = 150;

fn get_sign_bits(x: vec4f) -> vec4u {
    return bitcast<vec4u>(x) & SIGN_BIT;
}

fn get_exponent(x: vec4f) -> vec4i {
    return (bitcast<vec4i>(x) >> vec4(23u)) & vec4(255);
}

fn get_significand(x: vec4f) -> vec4u {
    return (bitcast<vec4u>(x) & vec4(0x7fffffu)) | vec4(0x800000u);
}

// If an operand is zero, infinite or NaN, the result needs no rounding.
fn are_normal(x: vec4f, y: vec4f) -> vec4<bool> {
    let min_exponent = min(get_exponent(x), get_exponent(y));
    let max_exponent = max(get_exponent(x), get_exponent(y));
    return (min_exponent > vec4(0)) & (max_exponent < vec4(255));
}

// 1 where a discarded bit is set. As the lowest kept bit, it distinguishes near ties from ties.
fn compute_sticky_bit(discarded_bits: vec4u) -> vec4u {
    return min(discarded_bits, vec4(1u));
}

// Returns the float nearest to an integer of at most 2^31.
fn round_to_float(integer: vec4u) -> vec4f {
    let discard_count = firstLeadingBit(integer | vec4(0x800000u)) - 23u;
    let discard_mask = (vec4(1u) << discard_count) - 1u;
    let odd = (integer >> discard_count) & compute_sticky_bit(discard_mask);
    return vec4f((integer + (discard_mask >> vec4(1u)) + odd) & ~discard_mask);
}

// Returns the float nearest to integer * 2^exponent, with the sign bits `signs`.
fn assemble_float(signs: vec4u, integer: vec4u, exponent: vec4i) -> vec4f {
    let rounded = round_to_float(integer);
    let biased = get_exponent(rounded) + exponent;
    var bits = bitcast<vec4u>(rounded) + (bitcast<vec4u>(exponent) << vec4(23u));
    bits = select(bits, vec4(0x7f800000u), biased >= vec4(255));
    bits = select(bits, vec4(0u), (biased <= vec4(0)) | (integer == vec4(0u)));
    return bitcast<vec4f>(bits | signs);
}

fn convert_to_float_exact(x: vec4i) -> vec4f {
    let bits = bitcast<vec4u>(x);
    let magnitude = round_to_float(select(bits, ~bits + 1u, x < vec4(0)));
    return bitcast<vec4f>(bitcast<vec4u>(magnitude) | (bits & SIGN_BIT));
}

fn add_exact(x: vec4f, y: vec4f) -> vec4f {
    let swapped = (bitcast<vec4u>(x) & ~SIGN_BIT) < (bitcast<vec4u>(y) & ~SIGN_BIT);
    let large = select(x, y, swapped);
    let small = select(y, x, swapped);
    let exponent_difference = vec4u(min(get_exponent(large) - get_exponent(small), vec4(31)));
    let first = get_significand(large) << vec4(6u);
    let unaligned = get_significand(small) << vec4(6u);
    let second = (unaligned >> exponent_difference) | compute_sticky_bit(unaligned & ((vec4(1u) << exponent_difference) - 1u));
    let significand_sum = select(first - second, first + second, get_sign_bits(x) == get_sign_bits(y));
    let signs = get_sign_bits(large) * compute_sticky_bit(significand_sum);
    return select(x + y, assemble_float(signs, significand_sum, get_exponent(large) - BIAS - 6), are_normal(x, y));
}

fn subtract_exact(x: vec4f, y: vec4f) -> vec4f {
    return add_exact(x, bitcast<vec4f>(bitcast<vec4u>(y) ^ SIGN_BIT));
}

fn multiply_exact(x: vec4f, y: vec4f) -> vec4f {
    // The top 30 of 48 bits, from halves of 12 bits.
    let x_high = get_significand(x) >> vec4(12u);
    let y_high = get_significand(y) >> vec4(12u);
    let x_low = get_significand(x) & vec4(0xfffu);
    let y_low = get_significand(y) & vec4(0xfffu);
    let low = x_low * y_low;
    let middle = x_high * y_low + x_low * y_high + (low >> vec4(12u));
    let top = ((x_high * y_high) << vec4(6u)) + (middle >> vec4(6u));
    let integer = top | compute_sticky_bit((middle & vec4(63u)) | (low & vec4(0xfffu)));
    let exponent = get_exponent(x) + get_exponent(y) - 2 * BIAS + 18;
    return select(x * y, assemble_float(get_sign_bits(x) ^ get_sign_bits(y), integer, exponent), are_normal(x, y));
}

fn divide_exact(x: vec4f, y: vec4f) -> vec4f {
    // Int64 division: a leading 1, and then three digits of 8 bits.
    let divisor = get_significand(y);
    let doubled = vec4u(get_significand(x) < divisor);
    let first = ((get_significand(x) << doubled) - divisor) << vec4(8u);
    let second = (first % divisor) << vec4(8u);
    let third = (second % divisor) << vec4(8u);
    let digits = ((first / divisor + 256u) * 256u + second / divisor) * 256u + third / divisor;
    let integer = digits * 2u + compute_sticky_bit(third % divisor);
    let exponent = get_exponent(x) - get_exponent(y) - vec4i(doubled) - 25;
    return select(x / y, assemble_float(get_sign_bits(x) ^ get_sign_bits(y), integer, exponent), are_normal(x, y));
}

// Four lanes of int64, which WGSL lacks, as their low and high words.

struct Int64 {
    low: vec4u,
    high: vec4u,
}

// From eight words in NumPy's layout.
fn unpack_int64(first: vec4u, second: vec4u) -> Int64 {
    return Int64(vec4(first.xz, second.xz), vec4(first.yw, second.yw));
}

fn extend_to_int64(x: vec4i) -> Int64 {
    return Int64(bitcast<vec4u>(x), bitcast<vec4u>(x >> vec4(31u)));
}

fn splat_int64_lane(x: Int64, lane: i32) -> Int64 {
    return Int64(vec4(x.low[lane]), vec4(x.high[lane]));
}

fn select_int64(if_false: Int64, if_true: Int64, condition: vec4<bool>) -> Int64 {
    let low = select(if_false.low, if_true.low, condition);
    return Int64(low, select(if_false.high, if_true.high, condition));
}

fn add_int64(x: Int64, y: Int64) -> Int64 {
    let low = x.low + y.low;
    return Int64(low, x.high + y.high + vec4u(low < x.low));
}

fn subtract_int64(x: Int64, y: Int64) -> Int64 {
    return Int64(x.low - y.low, x.high - y.high - vec4u(x.low < y.low));
}

fn multiply_int64(x: Int64, y: Int64) -> Int64 {
    // The high word of x.low * y.low, from 16-bit halves.
    let mask = vec4(0xffffu);
    let shift = vec4(16u);
    let first = (x.low >> shift) * (y.low & mask) + (((x.low & mask) * (y.low & mask)) >> shift);
    let second = (x.low & mask) * (y.low >> shift) + (first & mask);
    let carry = (x.low >> shift) * (y.low >> shift) + (first >> shift) + (second >> shift);
    return Int64(x.low * y.low, carry + x.low * y.high + x.high * y.low);
}

// Returns -1, 0 or 1 where x is less than, equal to or greater than y.
fn compare_int64(x: Int64, y: Int64) -> vec4i {
    let is_high_less = bitcast<vec4i>(x.high) < bitcast<vec4i>(y.high);
    let is_less = is_high_less | ((x.high == y.high) & (x.low < y.low));
    return select(vec4i((x.low != y.low) | (x.high != y.high)), vec4(-1), is_less);
}

fn select_int64_minimum(x: Int64, y: Int64) -> Int64 {
    return select_int64(x, y, compare_int64(x, y) > vec4(0));
}

fn select_int64_maximum(x: Int64, y: Int64) -> Int64 {
    return select_int64(x, y, compare_int64(x, y) < vec4(0));
}

fn convert_int64_to_float(x: Int64) -> vec4f {
    let signs = x.high & SIGN_BIT;
    let magnitude = select_int64(x, subtract_int64(Int64(), x), signs == SIGN_BIT);
    // Keep the 31 bits from the leading 1 on, which span its word and the next lower one.
    let has_high_word = magnitude.high != vec4(0u);
    let first = select(magnitude.low, magnitude.high, has_high_word);
    let second = select(vec4(0u), magnitude.low, has_high_word);
    let zero_count = 31u - firstLeadingBit(first | vec4(1u));
    let top = (first << zero_count) | ((second >> vec4(1u)) >> (31u - zero_count));
    let sticky_bit = compute_sticky_bit((top & vec4(1u)) | (second << zero_count));
    let exponent = select(vec4(1), vec4(33), has_high_word) - vec4i(zero_count);
    return assemble_float(signs, (top >> vec4(1u)) | sticky_bit, exponent);
}

// Functions that WGSL lacks, computes too coarsely, or leaves undefined for some operands.

const INFINITY_BITS = vec4(0x7f800000u);
const NAN_BITS = vec4(0x7fc00000u);

fn get_magnitude_bits(x: vec4f) -> vec4u {
    return bitcast<vec4u>(x) & vec4(0x7fffffffu);
}

// Tests the bits, since a compiler may assume that x == x.
fn is_nan(x: vec4f) -> vec4<bool> {
    return get_magnitude_bits(x) > INFINITY_BITS;
}

// False for -0.
fn is_negative(x: vec4f) -> vec4<bool> {
    return bitcast<vec4u>(x) > vec4(0x80000000u);
}

// Selects among integers, since WGSL has no non-finite float constants.
fn replace_bits(value: vec4f, bits: vec4u, condition: vec4<bool>) -> vec4f {
    return bitcast<vec4f>(select(bitcast<vec4u>(value), bits, condition));
}

fn compute_sign(x: vec4f) -> vec4f {
    return replace_bits(sign(x), NAN_BITS, is_nan(x));
}

fn compute_sqrt(x: vec4f) -> vec4f {
    return replace_bits(sqrt(x), NAN_BITS, is_negative(x));
}

// log((1 + s) / (1 - s)) for |s| < 0.18, where the truncation error is below 4e-9 relative.
fn sum_log_series(s: vec4f) -> vec4f {
    let t = s * s;
    return s * (2.0 + t * (2.0 / 3.0 + t * (2.0 / 5.0 + t * (2.0 / 7.0 + t * (2.0 / 9.0)))));
}

// The built-in log() has only an absolute error bound near 1.
fn compute_log(x: vec4f) -> vec4f {
    // A denormal is its bits, as an integer, times 2^-149.
    let bits = get_magnitude_bits(x);
    let is_denormal = bits < vec4(0x800000u);
    let normal_bits = select(bitcast<vec4i>(bits), bitcast<vec4i>(vec4f(bits)), is_denormal);

    // |x| = mantissa * 2^exponent, with the mantissa in [sqrt(1/2), sqrt(2)).
    let shift = (normal_bits - 0x3f3504f3) >> vec4(23u);
    let mantissa = bitcast<vec4f>(normal_bits - (shift << vec4(23u)));
    let exponent = vec4f(select(shift, shift - 149, is_denormal));

    var result = exponent * 0.69314718 + sum_log_series((mantissa - 1.0) / (mantissa + 1.0));
    result = replace_bits(result, vec4(0xff800000u), bits == vec4(0u));
    result = replace_bits(result, bits, bits >= INFINITY_BITS);
    return replace_bits(result, NAN_BITS, is_negative(x));
}

// Some devices form exp(x) and exp(-x), and then divide infinity by infinity.
fn compute_tanh(x: vec4f) -> vec4f {
    return replace_bits(tanh(clamp(x, vec4(-10.0), vec4(10.0))), NAN_BITS, is_nan(x));
}

// Abramowitz and Stegun, 7.1.26.
fn compute_erf(x: vec4f) -> vec4f {
    let magnitude = min(abs(x), vec4(4.0));
    let t = 1.0 / (1.0 + 0.3275911 * magnitude);
    let series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    return replace_bits(sign(x) * (1.0 - t * series * exp(-magnitude * magnitude)), NAN_BITS, is_nan(x));
}

// C's pow(). The built-in is defined only for a positive, finite base and a finite exponent.
fn compute_power(x: vec4f, y: vec4f) -> vec4f {
    let base_bits = get_magnitude_bits(x);
    let exponent_bits = get_magnitude_bits(y);
    let one_bits = get_magnitude_bits(vec4(1.0));
    let is_finite_base = base_bits < INFINITY_BITS;
    let is_finite_exponent = exponent_bits < INFINITY_BITS;

    let is_limit = (base_bits == vec4(0u)) | !is_finite_base | !is_finite_exponent;
    let limit_bits = select(vec4(0u), INFINITY_BITS, (base_bits > one_bits) != is_negative(y));
    var bits = select(bitcast<vec4u>(pow(abs(x), y)), limit_bits, is_limit);
    bits = select(bits, one_bits, base_bits == one_bits);

    let is_odd = is_finite_exponent & (fract(y * 0.5) == vec4(0.5));
    bits |= select(vec4(0u), bitcast<vec4u>(x) & vec4(0x80000000u), is_odd);

    let is_complex = is_negative(x) & is_finite_base & is_finite_exponent & (floor(y) != y);
    bits = select(bits, NAN_BITS, is_complex | is_nan(x) | is_nan(y));
    let is_one = (exponent_bits == vec4(0u)) | (bitcast<vec4u>(x) == one_bits);
    return bitcast<vec4f>(select(bits, one_bits, is_one));
}

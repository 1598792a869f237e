//! 16-bit floats, for which a GPU has instructions.

const SIGN: u16 = 0x8000;
const INFINITY: u16 = 0x7c00;

/// The value of bits without a sign, as if there were no infinity.
fn magnitude(bits: u16) -> f32 {
    let (exponent, fraction) = (i32::from(bits >> 10), f32::from(bits & 0x3ff));
    if exponent == 0 { fraction * 2f32.powi(-24) } else { (fraction + 1024.0) * 2f32.powi(exponent - 25) }
}

pub fn widen(bits: u16) -> f32 {
    let value = match bits & !SIGN {
        finite @ ..INFINITY => magnitude(finite),
        INFINITY => f32::INFINITY,
        _ => f32::NAN,
    };
    if bits & SIGN == 0 { value } else { -value }
}

/// Rounds to the nearest, and to even.
pub fn round(value: f32) -> u16 {
    if value.is_nan() {
        return !SIGN;
    }
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).clamp(-14, 16);
    let steps = (value.abs() * 2f32.powi(10 - exponent)).round_ties_even().min(2048.0) as u32;
    let bits = (((exponent + 14) as u32) << 10) + steps;
    bits.min(INFINITY.into()) as u16 | if value.is_sign_negative() { SIGN } else { 0 }
}

//! Floats of eight bits and fewer, after the ONNX documents "Float stored in 8 bits" and "Float stored in 4 bits".

use super::DType;

/// What becomes of a value beyond the range of an 8-bit float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Overflow {
    /// The largest finite value of that sign.
    Saturate,
    /// Infinity where the type has one, else NaN.
    NonFinite,
}

#[derive(Clone, Copy)]
pub(super) struct Format {
    /// The sign's bit, or 0 if there is none.
    sign: u8,
    mantissa_bits: i32,
    bias: i32,
    largest: u8,
    infinity: Option<u8>,
    /// Where this is the code of negative zero, the format has only one zero.
    nan: u8,
}

impl Format {
    pub(super) fn of(dtype: DType) -> Option<Self> {
        let (sign, mantissa_bits, bias, largest, infinity, nan) = match dtype {
            DType::F8E4M3Fn => (0x80, 3, 7, 0x7E, None, 0x7F),
            DType::F8E4M3Fnuz => (0x80, 3, 8, 0x7F, None, 0x80),
            DType::F8E5M2 => (0x80, 2, 15, 0x7B, Some(0x7C), 0x7E),
            DType::F8E5M2Fnuz => (0x80, 2, 16, 0x7F, None, 0x80),
            DType::F4E2M1 => (0x08, 1, 1, 0x07, None, 0x08),
            DType::F8E8M0 => (0, 0, 127, 0xFE, None, 0xFF),
            _ => return None,
        };
        Some(Self { sign, mantissa_bits, bias, largest, infinity, nan })
    }

    fn has_one_zero(self) -> bool {
        self.nan == 0x80
    }

    /// The 4-bit format spends every code on a finite value.
    fn is_always_finite(self) -> bool {
        self.sign == 0x08
    }

    pub(super) fn decode(self, code: u8) -> f64 {
        let bits = code & !self.sign;
        let (exponent, mantissa) = (i32::from(bits) >> self.mantissa_bits, bits & ((1 << self.mantissa_bits) - 1));
        let fraction = f64::from(mantissa) / f64::from(1 << self.mantissa_bits);
        let magnitude = if Some(bits) == self.infinity {
            f64::INFINITY
        } else if bits > self.largest || (self.has_one_zero() && code == self.nan) {
            f64::NAN
        } else if exponent == 0 && self.sign != 0 {
            fraction * 2f64.powi(1 - self.bias)
        } else {
            (1.0 + fraction) * 2f64.powi(exponent - self.bias)
        };
        if code & self.sign == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to the nearest value, and to the even code on a tie.
    pub(super) fn encode(self, value: f64, overflow: Overflow) -> u8 {
        let sign = if value.is_sign_negative() { self.sign } else { 0 };
        if value.is_nan() {
            return self.nan | sign;
        }
        let binade = ((value.to_bits() >> 52) & 0x7FF) as i32 - 1023;
        let exponent = binade.clamp(1 - self.bias, 200);
        let steps = (value.abs() * 2f64.powi(self.mantissa_bits - exponent)).round_ties_even();
        // The implicit one among the steps carries into the exponent field.
        let bits = f64::from((exponent + self.bias - 1) << self.mantissa_bits) + steps;
        if bits > f64::from(self.largest) {
            let saturates = overflow == Overflow::Saturate || self.is_always_finite();
            return sign | if saturates { self.largest } else { self.infinity.unwrap_or(self.nan) };
        }
        if bits == 0.0 && self.has_one_zero() { 0 } else { sign | bits as u8 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extremes_are_those_of_the_specification() {
        for (dtype, least, largest) in [
            (DType::F8E4M3Fn, 2f64.powi(-9), 448.0),
            (DType::F8E4M3Fnuz, 2f64.powi(-10), 240.0),
            (DType::F8E5M2, 2f64.powi(-16), 57344.0),
            (DType::F8E5M2Fnuz, 2f64.powi(-17), 57344.0),
            (DType::F4E2M1, 0.5, 6.0),
        ] {
            let format = Format::of(dtype).unwrap();
            assert_eq!(format.decode(1), least);
            assert_eq!(format.decode(format.encode(-1e30, Overflow::Saturate)), -largest);
        }
    }

    #[test]
    fn every_finite_code_survives_a_round_trip() {
        for (dtype, format) in DType::ALL.iter().filter_map(|&dtype| Some((dtype, Format::of(dtype)?))) {
            for code in (0..1u32 << dtype.bits()).map(|code| code as u8) {
                let value = format.decode(code);
                assert!(value.is_nan() || format.encode(value, Overflow::NonFinite) == code, "{dtype} {code}");
            }
        }
    }
}

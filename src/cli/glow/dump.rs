//! Glow's text form of a tensor.

use std::fmt::Write;

use crate::error::Result;
use crate::tensor::{DType, Number, Tensor};

pub fn tensor(tensor: &Tensor) -> Result<String> {
    let (numbers, shape) = (tensor.numbers()?, tensor.shape());
    let kind = match tensor.dtype() {
        DType::F32 => "float",
        DType::I32 => "index32",
        DType::I64 => "index64",
        other => other.name(),
    };
    let sizes: String = shape.iter().map(|size| format!("{size} ")).collect();
    let mut text = format!("shape: ( {sizes})\nelemkind: {kind}\n");
    if tensor.is_empty() {
        return Ok(text + "[]\n");
    }
    let values = || numbers.iter().map(Number::to_f64);
    let (max, min) = (values().fold(f64::NEG_INFINITY, f64::max), values().fold(f64::INFINITY, f64::min));
    let _ = writeln!(text, "max: {max:.5}  min: {min:.5}  avg: {:.5}", values().sum::<f64>() / tensor.len() as f64);

    let spans: Vec<usize> = (0..shape.len().max(1)).map(|axis| shape[axis..].iter().product()).collect();
    let brackets = |at: usize| spans.iter().filter(|&&span| at.is_multiple_of(span)).count();
    for (at, value) in values().enumerate() {
        let closed = brackets(at + 1);
        let _ = write!(text, "{}{value:.5}{}", "[".repeat(brackets(at)), "]".repeat(closed));
        text += if at + 1 == tensor.len() {
            "\n"
        } else if closed > 0 {
            ",\n"
        } else {
            ", "
        };
    }
    Ok(text)
}

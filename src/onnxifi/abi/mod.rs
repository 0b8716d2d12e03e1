//! The types and constants that C hosts see, from which `include/onnxifi.h` is generated.

#![allow(non_camel_case_types, non_snake_case, reason = "the names are ONNXIFI's")]

mod constants;
mod types;

pub use constants::*;
pub use types::*;

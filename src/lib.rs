//! A neural-network inference backend with the ONNXIFI C interface.

pub mod kernels;
pub mod options;
pub mod pool;
pub mod simd;

pub mod error;
pub mod tensor;

//! A neural-network inference backend with the ONNXIFI C interface.

pub mod backend;
pub mod error;
pub mod ir;
pub mod kernels;
pub mod loader;
pub mod opt;
pub mod options;
pub mod plan;
pub mod pool;
pub mod simd;
pub mod tensor;

//! The `CUDA` and `OpenCL` devices.

pub mod driver;

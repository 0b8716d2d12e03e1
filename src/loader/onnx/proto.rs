//! The messages of `proto/onnx.proto`.

#![allow(dead_code, clippy::all, reason = "generated code")]

include!(concat!(env!("OUT_DIR"), "/onnx.rs"));

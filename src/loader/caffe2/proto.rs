//! The messages of `proto/caffe2.proto`.

#![allow(dead_code, clippy::all, reason = "generated code")]

include!(concat!(env!("OUT_DIR"), "/caffe2.rs"));

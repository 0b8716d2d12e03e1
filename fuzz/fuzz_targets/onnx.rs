#![no_main]

use glow_onnxifi_fuzz::{load_and_run, mutate_as_protobuf, options};
use onnxifi::loader::Dialect;

mutate_as_protobuf!();

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| load_and_run(bytes, Dialect::Onnx, &options()));

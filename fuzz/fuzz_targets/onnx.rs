#![no_main]

use glow_onnxifi_fuzz::load_and_run;
use onnxifi::loader::Dialect;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| load_and_run(bytes, Dialect::Onnx));

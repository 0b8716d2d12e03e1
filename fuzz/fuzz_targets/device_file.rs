#![no_main]

use glow_onnxifi_fuzz::{refusable, with_file};
use onnxifi::Options;
use onnxifi::runtime::HostManager;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    with_file(bytes, |load_device_configs| {
        refusable(HostManager::new(&Options { load_device_configs, ..Options::default() }));
    });
});

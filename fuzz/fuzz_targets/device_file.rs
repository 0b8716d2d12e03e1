#![no_main]

use onnxifi::runtime::HostManager;
use onnxifi::{ErrorKind, Options};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = std::env::temp_dir().join(format!("glow-onnxifi-devices-{}.yaml", std::process::id()));
    std::fs::write(&path, bytes).unwrap();
    let opened = HostManager::new(&Options { load_device_configs: path.display().to_string(), ..Options::default() });
    std::fs::remove_file(&path).unwrap();
    assert!(opened.err().is_none_or(|error| error.kind() != ErrorKind::Internal));
});

//! The answers to `onnxGetBackendInfo`.

use super::abi::*;
use super::{BackendId, Outcome, failure};
use crate::loader::{Dialect, IR_VERSIONS, OPSETS};
use crate::options::{DeviceKind, Options};
use crate::runtime::Device;

impl BackendId {
    /// The value for `key` as the host receives it: a string with its NUL, or a `u64`.
    pub fn info(self, key: onnxBackendInfo, extensions: &str, options: &Options) -> Outcome<Vec<u8>> {
        let text = |text: &str| [text.as_bytes(), b"\0"].concat();
        let number = |number: u64| number.to_ne_bytes().to_vec();
        let devices = || Device::discover(&Options { backend: self.kind, ..options.clone() });
        Ok(match key {
            ONNXIFI_BACKEND_ONNXIFI_VERSION => number(1 << 32),
            ONNXIFI_BACKEND_NAME => text(env!("CARGO_PKG_NAME")),
            ONNXIFI_BACKEND_VENDOR => text("The glow-onnxifi project"),
            ONNXIFI_BACKEND_VERSION => text(env!("CARGO_PKG_VERSION")),
            ONNXIFI_BACKEND_EXTENSIONS => text(extensions),
            ONNXIFI_BACKEND_DEVICE => text(&self.device_name()),
            ONNXIFI_BACKEND_DEVICE_TYPE => number(match self.kind {
                DeviceKind::Cpu | DeviceKind::Interpreter => ONNXIFI_DEVICE_TYPE_CPU,
                DeviceKind::OpenCl | DeviceKind::Cuda => ONNXIFI_DEVICE_TYPE_GPU,
            }),
            ONNXIFI_BACKEND_ONNX_IR_VERSION => text(&words(IR_VERSIONS.map(|version| version.to_string()))),
            ONNXIFI_BACKEND_OPSET_VERSION => {
                text(&words(OPSETS.iter().map(|(domain, last)| format!("{domain}:{last}"))))
            }
            ONNXIFI_BACKEND_CAPABILITIES => number(
                ONNXIFI_CAPABILITY_THREAD_SAFE
                    | ONNXIFI_CAPABILITY_SYMBOLIC_BATCH_SIZE
                    | ONNXIFI_CAPABILITY_SYMBOLIC_SIZE_TENSORS,
            ),
            ONNXIFI_BACKEND_INIT_PROPERTIES => {
                number(ONNXIFI_BACKEND_PROPERTY_OPTIMIZATION | ONNXIFI_BACKEND_PROPERTY_LOG_LEVEL)
            }
            ONNXIFI_BACKEND_GRAPH_INIT_PROPERTIES => {
                number(ONNXIFI_GRAPH_PROPERTY_AUTO_INSTRUMENT_NODES | ONNXIFI_OPTIMIZATION_AOT)
            }
            ONNXIFI_BACKEND_MEMORY_TYPES => number(ONNXIFI_MEMORY_TYPE_CPU),
            ONNXIFI_BACKEND_SYNCHRONIZATION_TYPES => number(ONNXIFI_SYNCHRONIZATION_EVENT),
            ONNXIFI_BACKEND_MEMORY_SIZE => number(Device::total_capacity(&devices()?)),
            // A graph is placed on one device as a whole.
            ONNXIFI_BACKEND_MAX_GRAPH_SIZE => {
                number(devices()?.iter().map(|device| device.capacity()).max().unwrap_or(0))
            }
            ONNXIFI_BACKEND_MAX_GRAPH_COUNT => number(u64::MAX),
            _ => {
                return Err(failure!(
                    ONNXIFI_STATUS_UNSUPPORTED_ATTRIBUTE,
                    "this backend has no information key {key}"
                ));
            }
        })
    }

    /// Caffe2 reads this into 64 bytes, and offloads to the first ID whose answer contains its name.
    fn device_name(self) -> String {
        match self.dialect {
            Dialect::Caffe2Host | Dialect::Caffe2 => format!("{} (Caffe2)", self.kind),
            Dialect::Onnx => format!("{} (ONNX)", self.kind),
        }
    }
}

fn words(words: impl Iterator<Item = String>) -> String {
    words.collect::<Vec<_>>().join(" ")
}

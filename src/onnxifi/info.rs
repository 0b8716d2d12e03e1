//! The answers to `onnxGetBackendInfo`.

use super::abi::*;
use super::{BackendId, Outcome, device_interop, failure};
use crate::backend::gpu::driver::{self, DeviceInfo, Identity};
use crate::loader::{Dialect, IR_VERSIONS, OPSETS};
use crate::options::Options;
use crate::runtime::Device;

impl BackendId {
    /// The value for `key` as the host receives it: a string with its NUL, or a `u64`.
    pub fn info(self, key: onnxBackendInfo, extensions: &str, options: &Options) -> Outcome<Vec<u8>> {
        let text = |text: &str| [text.as_bytes(), b"\0"].concat();
        let number = |number: u64| number.to_ne_bytes().to_vec();
        let options = self.narrow(options.clone());
        let devices = || Device::discover(&options);
        let gpu = || driver::list(self.kind).into_iter().nth(options.device_id);
        let (memory_type, property) = device_interop(self.kind).unwrap_or_default();
        Ok(match key {
            ONNXIFI_BACKEND_ONNXIFI_VERSION => number(1 << 32),
            ONNXIFI_BACKEND_NAME => text(env!("CARGO_PKG_NAME")),
            ONNXIFI_BACKEND_VENDOR => text("The glow-onnxifi project"),
            ONNXIFI_BACKEND_VERSION => text(env!("CARGO_PKG_VERSION")),
            ONNXIFI_BACKEND_EXTENSIONS => text(extensions),
            ONNXIFI_BACKEND_DEVICE => text(&self.device_name(gpu())),
            ONNXIFI_BACKEND_DEVICE_TYPE => number(match gpu() {
                Some(DeviceInfo { is_gpu: true, .. }) => ONNXIFI_DEVICE_TYPE_GPU,
                _ => ONNXIFI_DEVICE_TYPE_CPU,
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
                number(ONNXIFI_BACKEND_PROPERTY_OPTIMIZATION | ONNXIFI_BACKEND_PROPERTY_LOG_LEVEL | property)
            }
            ONNXIFI_BACKEND_GRAPH_INIT_PROPERTIES => {
                number(ONNXIFI_GRAPH_PROPERTY_AUTO_INSTRUMENT_NODES | ONNXIFI_OPTIMIZATION_AOT)
            }
            ONNXIFI_BACKEND_MEMORY_TYPES if self.dialect == Dialect::Onnx => number(memory_type),
            ONNXIFI_BACKEND_MEMORY_TYPES => number(ONNXIFI_MEMORY_TYPE_CPU),
            ONNXIFI_BACKEND_SYNCHRONIZATION_TYPES => number(ONNXIFI_SYNCHRONIZATION_EVENT),
            ONNXIFI_BACKEND_MEMORY_SIZE | ONNXIFI_BACKEND_MAX_GRAPH_SIZE => number(Device::total_capacity(&devices()?)),
            ONNXIFI_BACKEND_MAX_GRAPH_COUNT => number(u64::MAX),
            _ => number(self.identifier(key, options.device_id).ok_or_else(|| {
                failure!(ONNXIFI_STATUS_UNSUPPORTED_ATTRIBUTE, "this backend has no information key {key}")
            })?),
        })
    }

    /// The optional keys, by which a host finds the same GPU in another interface.
    fn identifier(self, key: onnxBackendInfo, ordinal: usize) -> Option<u64> {
        match (key, driver::identify(self.kind, ordinal).ok()?) {
            (ONNXIFI_BACKEND_CUDA_INDEX, Identity::Cuda { .. }) => Some(ordinal as u64),
            (ONNXIFI_BACKEND_PCI_DOMAIN_ID, Identity::Cuda { pci_domain, .. }) => Some(pci_domain),
            (ONNXIFI_BACKEND_PCI_BUS_ID, Identity::Cuda { pci_bus, .. }) => Some(pci_bus),
            (ONNXIFI_BACKEND_PCI_DEVICE_ID, Identity::Cuda { pci_device, .. }) => Some(pci_device),
            (ONNXIFI_BACKEND_OPENCL_PLATFORM_ID, Identity::OpenCl { platform, .. }) => Some(platform),
            (ONNXIFI_BACKEND_OPENCL_DEVICE_ID, Identity::OpenCl { device, .. }) => Some(device),
            _ => None,
        }
    }

    /// Caffe2 reads this into 64 bytes, and offloads to the first ID whose answer contains its name.
    fn device_name(self, gpu: Option<DeviceInfo>) -> String {
        let models = if self.dialect == Dialect::Onnx { "ONNX" } else { "Caffe2" };
        let product = gpu.map(|gpu| format!(": {}", gpu.name)).unwrap_or_default();
        let name = format!("{} ({models}){product}", self.kind);
        name[..name.floor_char_boundary(63)].to_owned()
    }
}

fn words(words: impl Iterator<Item = String>) -> String {
    words.collect::<Vec<_>>().join(" ")
}

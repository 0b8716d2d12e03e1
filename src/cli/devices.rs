//! `devices`: what this machine has to run models on.

use clap::Args;
use serde_json::json;

use super::console;
use crate::backend::gpu::driver;
use crate::error::Result;
use crate::executor::OptionFlags;
use crate::options::{self, DeviceKind, Options};
use crate::pool;
use crate::runtime::Device;
use crate::simd;

/// Lists the devices that were found, and why others were not
#[derive(Args)]
pub struct Devices {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: OptionFlags,
}

impl Devices {
    pub fn execute(self) -> Result<()> {
        let options = self.options.options()?;
        options::set_log_level(options.log);
        let (mut rows, mut entries) = (Vec::new(), Vec::new());
        for kind in DeviceKind::ALL {
            let (num_devices, load_device_configs) = (usize::from(kind.is_host()), String::new());
            let all = Options { backend: kind, num_devices, device_id: 0, load_device_configs, ..options.clone() };
            match Device::discover(&all) {
                Ok(devices) => {
                    for (device, about) in devices.iter().zip(descriptions(kind)) {
                        let (name, memory) = (&**device.name(), device.capacity());
                        rows.push(vec![name.to_owned(), format!("{about}, {}", console::bytes(memory))]);
                        entries.push(
                            json!({"kind": kind.name(), "name": name, "description": about, "memory_bytes": memory}),
                        );
                    }
                }
                Err(error) => {
                    rows.push(vec![kind.to_string(), format!("none: {error}")]);
                    entries.push(json!({"kind": kind.name(), "error": error.message()}));
                }
            }
        }
        if self.json { console::print_line(json!(entries)) } else { console::print(&console::table("ll", &rows)) }
    }
}

fn descriptions(kind: DeviceKind) -> Vec<String> {
    match kind {
        DeviceKind::Cpu => {
            let cores = pool::cores();
            vec![format!("{}, {}", console::counted(cores, "core"), simd::level().name())]
        }
        DeviceKind::Interpreter => vec!["reference code on one core".to_owned()],
        _ => {
            driver::list(kind).iter().map(|gpu| format!("{}, {} compute units", gpu.name, gpu.compute_units)).collect()
        }
    }
}

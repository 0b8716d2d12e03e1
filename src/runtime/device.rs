//! The devices of a HostManager, each a budget of memory for weights.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::process;
use crate::error;
use crate::error::Result;
use crate::options::{DeviceKind, Options};

/// One device and the bytes of weights on it.
#[derive(Debug)]
pub struct Device {
    kind: DeviceKind,
    capacity: u64,
    used: AtomicU64,
}

/// Bytes charged to a device, until dropped.
#[derive(Debug)]
pub(super) struct Reservation {
    device: Arc<Device>,
    bytes: u64,
}

impl Device {
    /// The devices that `options` ask for, or why this machine has none of that kind.
    pub fn discover(options: &Options) -> Result<Vec<Arc<Self>>> {
        let kind = options.backend;
        let kibibytes = match kind {
            DeviceKind::Cpu => options.cpu_memory,
            DeviceKind::Interpreter => options.interpreter_memory,
            DeviceKind::OpenCl | DeviceKind::Cuda => return Err(error!(DeviceUnavailable, "found no {kind} device")),
        };
        let capacity = if kibibytes == 0 { process::physical_memory() } else { kibibytes.saturating_mul(1024) };
        let count = match (options.num_devices, options.num_threads) {
            (0, 0) => std::thread::available_parallelism().map_or(1, usize::from),
            (0, count) | (count, _) => count,
        };
        Ok((0..count).map(|_| Arc::new(Self { kind, capacity, used: AtomicU64::new(0) })).collect())
    }

    /// The bytes that `devices` can hold together. Devices that compute on the host share its memory.
    pub fn total_capacity(devices: &[Arc<Self>]) -> u64 {
        let budgets = devices.iter().fold(0, |sum: u64, device| sum.saturating_add(device.capacity));
        budgets.min(process::physical_memory())
    }

    /// The budget in bytes.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The part of the budget that no network holds.
    pub fn available(&self) -> u64 {
        self.capacity - self.used.load(Ordering::Relaxed)
    }

    pub(super) fn reserve(self: &Arc<Self>, bytes: u64) -> Result<Reservation> {
        let charge = |used: u64| used.checked_add(bytes).filter(|&total| total <= self.capacity);
        match self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, charge) {
            Ok(_) => Ok(Reservation { device: Arc::clone(self), bytes }),
            Err(used) => Err(error!(
                NoDeviceMemory,
                "the weights take {bytes} bytes, and the emptiest {} device has {} of {} free",
                self.kind,
                self.capacity - used,
                self.capacity
            )),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.device.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

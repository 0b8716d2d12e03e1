//! The kinds of device that an option can name.

use std::fmt;

/// A kind of device. Each has one backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DeviceKind {
    /// Tuned, vectorized and threaded kernels.
    Cpu,
    /// Plain reference code.
    Interpreter,
    /// Any OpenCL device.
    OpenCl,
    /// An NVIDIA GPU.
    Cuda,
}

impl DeviceKind {
    /// Every kind, whether or not this machine has such a device.
    pub const ALL: [Self; 4] = [Self::Cpu, Self::Interpreter, Self::OpenCl, Self::Cuda];

    /// The kind with this name, in any case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    /// Whether it computes in the host's memory.
    pub fn is_host(self) -> bool {
        matches!(self, Self::Cpu | Self::Interpreter)
    }

    /// The name that users write.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "CPU",
            Self::Interpreter => "Interpreter",
            Self::OpenCl => "OpenCL",
            Self::Cuda => "CUDA",
        }
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

//! Backend IDs, and the backends that load graphs.

use std::sync::Arc;

use super::ports::check_ports;
use super::{Descriptor, Graph, Outcome, failure};
use crate::loader::{Dialect, LoadOptions};
use crate::options::DeviceKind;
use crate::runtime::{BorrowedWeight, HostManager, ModelSource};

/// What an ID stands for: a kind of device, and the dialect of the models and hosts that it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BackendId {
    pub(super) kind: DeviceKind,
    pub(super) dialect: Dialect,
}

impl BackendId {
    pub fn check_compatibility(self, model: &[u8]) -> Outcome {
        check_ports(&self.source(model, Vec::new()).check()?)
    }

    fn source<'a>(self, bytes: &'a [u8], weights: Vec<BorrowedWeight<'a>>) -> ModelSource<'a> {
        ModelSource { bytes, weights, options: LoadOptions { dialect: self.dialect, ..LoadOptions::default() } }
    }
}

pub struct Backend {
    id: BackendId,
    host: Arc<HostManager>,
}

impl Backend {
    pub(super) fn new(id: BackendId, host: Arc<HostManager>) -> Self {
        Self { id, host }
    }

    pub fn load(&self, model: &[u8], weights: &[Descriptor<'_>]) -> Outcome<Graph> {
        let weights = weights.iter().map(|weight| borrow_weight(weight, self.id.dialect)).collect::<Outcome<_>>()?;
        let network = self.host.add_network(&self.id.source(model, weights))?;
        check_ports(network.signature())?;
        Ok(Graph::new(network, self.id.dialect))
    }
}

fn borrow_weight<'a>(descriptor: &'a Descriptor<'_>, dialect: Dialect) -> Outcome<BorrowedWeight<'a>> {
    let Descriptor { name, tensor, .. } = descriptor;
    if descriptor.is_offline {
        return Err(failure!(ONNXIFI_STATUS_INTERNAL_ERROR, "weight {name:?} is offline, and no loader is registered"));
    }
    descriptor.check_present()?;
    Ok(BorrowedWeight {
        name,
        dtype: tensor.dtype(),
        shape: tensor.shape(),
        bytes: tensor.bytes(),
        // An ONNX model carries its own scales and zero points.
        quantization: if dialect == Dialect::Onnx { Vec::new() } else { descriptor.quantization()? },
    })
}

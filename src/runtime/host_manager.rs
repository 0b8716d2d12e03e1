//! The devices of one kind, and the queue in front of them.

use std::sync::Arc;

use super::network::Plan;
use super::process::PerProcess;
use super::queue::{Admission, Job, Priority, Queue, Ticket};
use super::{Device, ModelSource, Network};
use crate::backend::{self, Backend};
use crate::error;
use crate::error::Result;
use crate::ir::Stages;
use crate::loader::Model;
use crate::options::Options;
use crate::pool::Lease;

/// Compiles networks for its devices and decides which request computes next. Its networks keep it alive, and its
/// threads end when it is dropped.
pub struct HostManager {
    options: Options,
    /// Before `pool`, so that the last jobs still have their threads.
    queue: PerProcess<Queue>,
    devices: Vec<Arc<Device>>,
    backend: Arc<dyn Backend>,
    pool: Lease,
}

impl HostManager {
    /// Opens the devices of the kind `options.backend`. No thread starts before there is work for it.
    pub fn new(options: &Options) -> Result<Arc<Self>> {
        let devices = Device::discover(options)?;
        let backend = backend::open(options.backend, options)?;
        let pool = Lease::new(options.num_threads);
        let mut options = options.clone();
        if options.max_active_requests == 0 {
            options.max_active_requests = pool.threads().max(devices.len());
        }
        log::info!("opened {} {} device(s) with {} thread(s)", devices.len(), options.backend, pool.threads());
        Ok(Arc::new(Self { queue: PerProcess::new(new_queue(&options)), options, devices, backend, pool }))
    }

    /// The options that it was made with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn devices(&self) -> &[Arc<Device>] {
        &self.devices
    }

    /// Loads and compiles a model. Dropping the network removes it from its device.
    pub fn add_network(self: &Arc<Self>, source: &ModelSource<'_>) -> Result<Network> {
        self.with_threads(|| source.load(&|loaded| Network::new(Arc::clone(self), loaded)))
    }

    /// Queues a job, which a worker or a thread that joins its ticket will run.
    pub fn submit(&self, priority: Priority, admission: Admission, job: Box<dyn Job>) -> Result<Ticket> {
        self.queue().submit(priority, admission, job)
    }

    /// Compiles a graph as a whole and places it on the device with the most room.
    pub(super) fn compile(&self, Model { signature, graph }: Model) -> Result<Plan> {
        let input_requirements = Stages::of(&graph).requirements(&graph).into_iter().next().unwrap_or_default();
        let executable = self.backend.compile(graph)?;
        let emptiest = self.devices.iter().max_by_key(|device| device.available());
        let device = emptiest.ok_or_else(|| error!(DeviceUnavailable, "found no {} device", self.options.backend))?;
        let _memory = device.reserve(executable.weight_bytes() as u64)?;
        Ok(Plan { signature, input_requirements, executable, _memory })
    }

    pub(super) fn with_threads<T>(&self, work: impl FnOnce() -> T) -> T {
        self.pool.scope(work)
    }

    pub(super) fn queue(&self) -> &Queue {
        self.queue.get(&|| new_queue(&self.options))
    }
}

fn new_queue(options: &Options) -> Queue {
    Queue::new(options.max_active_requests, options.max_queue_size)
}

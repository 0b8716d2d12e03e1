//! The devices, and the queue in front of them.

use std::cmp::Reverse;
use std::sync::Arc;

use super::plan::{Plan, Provisioner};
use super::process::PerProcess;
use super::queue::{Admission, Job, Priority, Queue, Ticket};
use super::{Device, ModelSource, Network};
use crate::error::Result;
use crate::ir::{Graph, Node};
use crate::loader::{Loaded, Model};
use crate::options::Options;
use crate::partition::{self, Partitioned, Target};
use crate::pool::Lease;

/// Compiles networks for its devices and decides which request computes next. Its networks keep it alive, and its
/// threads end when it is dropped.
pub struct HostManager {
    options: Options,
    /// Before `pool`, so that the last jobs still have their threads.
    queue: PerProcess<Queue>,
    devices: Vec<Arc<Device>>,
    pool: Lease,
}

impl HostManager {
    /// Opens the devices that `options` ask for. No thread starts before there is work for it.
    pub fn new(options: &Options) -> Result<Arc<Self>> {
        let devices = Device::discover(options)?;
        let pool = Lease::new(options.num_threads);
        let mut options = options.clone();
        if options.max_active_requests == 0 {
            options.max_active_requests = pool.threads().max(devices.len());
        }
        log::info!("opened {devices:?} with {} thread(s)", pool.threads());
        Ok(Arc::new(Self { queue: PerProcess::new(new_queue(&options)), options, devices, pool }))
    }

    /// The options that it was made with.
    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn devices(&self) -> &[Arc<Device>] {
        &self.devices
    }

    /// Loads and compiles a model. Dropping the network removes it from its devices.
    pub fn add_network(self: &Arc<Self>, source: &ModelSource<'_>) -> Result<Network> {
        self.with_threads(|| source.load(&|loaded| Network::new(Arc::clone(self), loaded)))
    }

    /// Compiles a graph that is already built.
    pub fn add_model(self: &Arc<Self>, model: Model) -> Result<Network> {
        self.with_threads(|| Network::new(Arc::clone(self), Loaded::Ready(Box::new(model))))
    }

    /// Queues a job, which a worker or a thread that joins its ticket will run.
    pub fn submit(&self, priority: Priority, admission: Admission, job: Box<dyn Job>) -> Result<Ticket> {
        self.queue().submit(priority, admission, job)
    }

    /// Partitions a graph, and compiles each partition for its devices.
    pub(super) fn compile(&self, Model { signature, graph }: Model) -> Result<Plan> {
        let partitioned = self.partition(graph)?;
        let (mut provisioner, graphs) =
            Provisioner::new(signature, partitioned, &self.devices, self.options.saturate_host)?;
        for (stage, graph) in graphs.into_iter().enumerate() {
            provisioner.compile(stage, graph)?;
        }
        Ok(provisioner.finish())
    }

    fn partition(&self, graph: Graph) -> Result<Partitioned> {
        let is_first_of_kind =
            |device: &&Arc<Device>| self.devices[..device.id()].iter().all(|earlier| earlier.kind() != device.kind());
        let judges: Vec<_> = (self.devices.iter().filter(is_first_of_kind))
            .map(|device| (device.kind(), |graph: &Graph, node: &Node| device.backend().supports(graph, node)))
            .collect();
        let mut targets = Vec::new();
        for (kind, supports) in &judges {
            let own = self.devices.iter().filter(|device| device.kind() == *kind);
            let mut room: Vec<u64> = own.map(|device| device.available()).collect();
            room.sort_by_key(|&bytes| Reverse(bytes));
            targets.push(Target { kind: *kind, room, supports });
        }
        partition::partition(graph, None, &targets, &self.options)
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

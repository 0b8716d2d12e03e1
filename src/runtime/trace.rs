//! What happened during one run, on the wall clock.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::process;
use crate::backend::OperatorTime;

/// The span of a whole run, named `run`, followed by one for each operator.
#[derive(Clone, Debug)]
pub struct RunTrace {
    pub events: Vec<TraceEvent>,
}

/// One span.
#[derive(Clone, Debug)]
pub struct TraceEvent {
    /// The operator or kernel.
    pub name: Arc<str>,
    /// The node of the user's model, or nothing.
    pub origin: Arc<str>,
    /// The device that ran it, or nothing.
    pub device: Arc<str>,
    /// Since the Unix epoch.
    pub start: Duration,
    pub duration: Duration,
    pub thread: u32,
}

impl RunTrace {
    /// Times `run`, which adds its operators to the list that it is given.
    pub fn record<T>(run: impl FnOnce(&mut Vec<OperatorTime>) -> T) -> (T, Self) {
        let epoch_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (began, mut operators) = (Instant::now(), Vec::new());
        let result = run(&mut operators);
        let thread = process::thread_id();
        let whole = TraceEvent {
            name: "run".into(),
            origin: "".into(),
            device: "".into(),
            start: epoch_time,
            duration: began.elapsed(),
            thread,
        };
        let parts =
            operators.into_iter().map(|OperatorTime { name, origin, start, duration, device, thread, .. }| {
                TraceEvent {
                    name,
                    device,
                    origin,
                    start: epoch_time + start.saturating_duration_since(began),
                    duration,
                    thread,
                }
            });
        (result, Self { events: std::iter::once(whole).chain(parts).collect() })
    }
}

impl TraceEvent {
    /// The name and the origin in one string. An origin usually starts with its operator's name.
    pub fn label(&self) -> String {
        let (name, origin) = (&*self.name, &*self.origin);
        if origin.starts_with(name) { origin.to_owned() } else { format!("{name} {origin}").trim_end().to_owned() }
    }
}

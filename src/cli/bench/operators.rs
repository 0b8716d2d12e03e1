//! Where a run's time goes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value as Json, json};

use crate::cli::console;
use crate::error::Result;
use crate::session::Session;
use crate::tensor::Input;

/// The nodes of one kind on one device, or a single node.
pub struct Row {
    name: String,
    device: String,
    count: usize,
    time: Duration,
    work: u64,
}

impl Row {
    fn flops(&self) -> f64 {
        self.work as f64 / self.time.as_secs_f64().max(1e-9)
    }
}

/// The rows of the fastest of `runs` runs, the slowest row first.
pub fn measure(session: &Session, inputs: &[Input<'_>], runs: usize, by_node: bool) -> Result<Vec<Row>> {
    let profiles = (0..runs).map(|_| session.profile(inputs)).collect::<Result<Vec<_>>>()?;
    let fastest = profiles.into_iter().min_by_key(|steps| steps.iter().map(|step| step.duration).sum::<Duration>());
    let mut rows = BTreeMap::new();
    for step in fastest.unwrap_or_default() {
        let name = if by_node { format!("{}: {}", step.name, step.origin) } else { step.name.to_string() };
        let empty =
            Row { name: name.clone(), device: step.device.to_string(), count: 0, time: Duration::ZERO, work: 0 };
        let row = rows.entry((name, step.device)).or_insert(empty);
        row.count += 1;
        row.time += step.duration;
        row.work += step.work;
    }
    let mut rows: Vec<Row> = rows.into_values().collect();
    rows.sort_by_key(|row| Reverse(row.time));
    Ok(rows)
}

pub fn table(rows: &[Row], peak: Option<f64>) -> String {
    let total = rows.iter().map(|row| row.time).sum::<Duration>().as_secs_f64().max(1e-9);
    let line = |row: &Row| {
        vec![
            row.name.clone(),
            row.device.clone(),
            row.count.to_string(),
            format!("{:.2?}", row.time),
            format!("{:.1}%", 100.0 * row.time.as_secs_f64() / total),
            format!("{:.1}", row.flops() / 1e9),
            peak.map_or("-".to_owned(), |peak| format!("{:.0}%", 100.0 * row.flops() / peak)),
        ]
    };
    let heading = ["Operator", "Device", "Count", "Time", "Share", "GFLOP/s", "Of peak"].map(str::to_owned).to_vec();
    console::table("llrrrrr", &std::iter::once(heading).chain(rows.iter().map(line)).collect::<Vec<_>>())
}

pub fn to_json(rows: &[Row], peak: Option<f64>) -> Json {
    let entry = |row: &Row| {
        json!({
            "name": row.name, "device": row.device, "count": row.count, "ms": row.time.as_secs_f64() * 1e3,
            "gflops": row.flops() / 1e9, "share_of_peak": peak.map(|peak| row.flops() / peak),
        })
    };
    rows.iter().map(entry).collect()
}

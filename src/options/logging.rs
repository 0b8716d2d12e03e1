//! Logging to standard error, on request only.

use log::LevelFilter;
use once_cell::sync::OnceCell;

/// Logs to standard error from `level` up. A Rust program that installed its own logger keeps it, and its level.
pub fn set_log_level(level: LevelFilter) {
    static LOGGER_IS_OURS: OnceCell<bool> = OnceCell::new();
    if level == LevelFilter::Off && LOGGER_IS_OURS.get().is_none() {
        return;
    }
    let install = || env_logger::Builder::new().filter_module("onnxifi", LevelFilter::Trace).try_init().is_ok();
    if *LOGGER_IS_OURS.get_or_init(install) {
        log::set_max_level(level);
    }
}

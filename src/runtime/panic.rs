//! Keeps this library's own faults from ending the process that hosts it.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error;
use crate::error::{Error, Result};

/// Runs `work` and turns a panic into an internal error, and an abandoned run into its own.
pub(crate) fn contain_panic<T>(work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| describe(&*payload))
}

#[cold]
fn describe(payload: &(dyn Any + Send)) -> Error {
    if let Some(abandoned) = payload.downcast_ref::<Error>() {
        return abandoned.clone();
    }
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    error!(Internal, "a fault in glow-onnxifi: {}", text.unwrap_or("no description"))
}

#[test]
fn a_panic_becomes_an_error_with_its_text() {
    let error = contain_panic(|| panic!("slot {} is taken", 3)).unwrap_err();
    assert!(error.kind() == error::ErrorKind::Internal && error.message().ends_with("slot 3 is taken"));
}

//! The exported C functions. Each checks and converts its arguments, calls `onnxifi` and maps the result.
//!
//! The doc comments of exported items become those of `include/onnxifi.h`.
//!
//! # The host's promise
//! Every `unsafe` block here rests on the same contract, which `docs/c-api.md` states for hosts: a pointer is null
//! or valid for the length that goes with it, strings end in a NUL, and a bound buffer stays valid, and is left
//! alone by the host, from the start of a run to its end.

#![allow(unsafe_code, reason = "the C boundary")]
#![allow(non_snake_case, reason = "the names are ONNXIFI's")]

mod backends;
mod boundary;
mod descriptors;
mod events;
mod extensions;
mod graphs;
mod inspection;
mod options;
mod pointers;
mod traces;
mod weights;

//! Runs a model through the Rust interface, behind the functions of `benches/c/caller.h`. Every run returns new tensors.

#![allow(unsafe_code, reason = "the benchmark hands over its arrays as pointers")]
#![allow(clippy::missing_safety_doc, reason = "caller.h is the contract")]

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::slice;

use onnxifi::tensor::TensorView;
use onnxifi::{Options, Result, Session};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Array {
    name: *const c_char,
    onnx_type: i32,
    rank: u32,
    shape: *const usize,
    data: *mut u8,
    bytes: usize,
}

#[derive(Default)]
struct State {
    options: Options,
    session: Option<Session>,
    inputs: Vec<TensorView<'static>>,
    outputs: Vec<Array>,
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

/// Null, or the text of the error.
fn with_state(work: impl FnOnce(&mut State) -> Result<()>) -> *const c_char {
    let text = |error: onnxifi::Error| CString::new(error.to_string()).unwrap_or_default().into_raw().cast_const();
    STATE.with_borrow_mut(work).map_or_else(text, |()| std::ptr::null())
}

#[unsafe(no_mangle)]
pub extern "C" fn caller_start(threads: c_int) -> *const c_char {
    with_state(|state| {
        state.options = Options { num_threads: threads as usize, ..Options::from_env()? };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn caller_load(path: *const c_char) -> *const c_char {
    // SAFETY: by the contract.
    let path = unsafe { CStr::from_ptr(path) }.to_string_lossy();
    with_state(|state| Session::from_path(&*path, &state.options).map(|session| state.session = Some(session)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn caller_bind(arrays: *const Array, inputs: usize, outputs: usize) -> *const c_char {
    // SAFETY: by the contract, the arrays stay valid until the next call.
    with_state(|state| unsafe {
        let (inputs, outputs) = slice::from_raw_parts(arrays, inputs + outputs).split_at(inputs);
        state.inputs.clear();
        for port in state.session.iter().flat_map(Session::inputs) {
            for array in inputs.iter().filter(|array| CStr::from_ptr(array.name).to_bytes() == port.name.as_bytes()) {
                let shape = slice::from_raw_parts(array.shape, array.rank as usize);
                state.inputs.push(TensorView::new(
                    port.ty.dtype(),
                    shape,
                    slice::from_raw_parts(array.data, array.bytes),
                )?);
            }
        }
        state.outputs = outputs.to_vec();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn caller_run(repeats: usize) -> *const c_char {
    with_state(|State { session, inputs, outputs, .. }| {
        let session = session.as_ref().expect("the benchmark loads before it runs");
        (1..repeats).try_for_each(|_| session.run(inputs).map(drop))?;
        for (result, array) in session.run(inputs)?.iter().zip(outputs) {
            // SAFETY: by the contract.
            unsafe { slice::from_raw_parts_mut(array.data, array.bytes) }.copy_from_slice(result.bytes());
        }
        Ok(())
    })
}

//! The handles and structures of the C interface, laid out as in foxi.

use std::ffi::{c_char, c_void};

/// A device and a model format. Like every handle it is a number, never an address.
pub type onnxBackendID = *mut c_void;
/// An initialized backend.
pub type onnxBackend = *mut c_void;
/// A compiled model.
pub type onnxGraph = *mut c_void;
/// A signal that fires once.
pub type onnxEvent = *mut c_void;
/// One of the `ONNXIFI_STATUS_` constants.
pub type onnxStatus = i32;
/// One constant of a group.
pub type onnxEnum = u64;
/// A sum of constants of a group.
pub type onnxBitfield = u64;
/// The address of a buffer, or a device's handle for it.
pub type onnxPointer = u64;
/// One of the `ONNXIFI_EVENT_STATE_` constants.
pub type onnxEventState = i32;
/// A key for `onnxGetBackendInfo`.
pub type onnxBackendInfo = i32;
/// An extension function. Cast it to its own type before the call.
pub type onnxExtensionFunctionPointer = Option<unsafe extern "C" fn() -> onnxStatus>;

/// A dense, row-major tensor in the host's memory.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct onnxTensorDescriptorV1 {
    /// `ONNXIFI_TAG_TENSOR_DESCRIPTOR_V1`.
    pub tag: i32,
    /// The tensor's name in the model.
    pub name: *const c_char,
    /// An `ONNXIFI_DATATYPE_` constant.
    pub dataType: onnxEnum,
    /// An `ONNXIFI_MEMORY_TYPE_` constant.
    pub memoryType: onnxEnum,
    /// The rank: 0 for a scalar.
    pub dimensions: u32,
    /// One size per dimension. It may be null for a scalar.
    pub shape: *const u64,
    /// The dimension along which scales and biases vary.
    pub quantizationAxis: u32,
    /// The number of scale and bias pairs. With 0, the three other quantization fields are not read.
    pub quantizationParams: u64,
    /// `quantizationParams` scales.
    pub scales: *const f32,
    /// `quantizationParams` zero points.
    pub biases: *const i32,
    /// Non-zero for a weight whose values come later, from a deferred-weight loader.
    pub isOffline: u8,
    /// The first element, aligned to its type. It may be null for an empty tensor.
    pub buffer: onnxPointer,
}

/// The condition for a run to start, or the sign that it has ended.
#[repr(C)]
#[derive(Debug)]
pub struct onnxMemoryFenceV1 {
    /// `ONNXIFI_TAG_MEMORY_FENCE_V1`.
    pub tag: i32,
    /// `ONNXIFI_SYNCHRONIZATION_EVENT`.
    pub r#type: onnxEnum,
    /// The host makes an input fence's event, the library an output fence's. The host releases both.
    pub event: onnxEvent,
}

/// One span of a run.
#[repr(C)]
#[derive(Debug)]
pub struct onnxTraceEvent {
    /// What happened, cut to `ONNXIFI_TRACE_EVENT_NAME_SIZE` bytes and ended by a NUL.
    pub eventName: [c_char; 33],
    /// `B` (begin), `E` (end), `I` (instant) or `X` (complete, with a duration).
    pub eventType: c_char,
    /// Microseconds since the Unix epoch.
    pub timestamp: u64,
    /// The thread on which it happened.
    pub tid: u32,
    /// Microseconds.
    pub duration: u64,
}

/// The trace of a run, to be handed back through `onnxReleaseTraceEvents`.
#[repr(C)]
#[derive(Debug)]
pub struct onnxTraceEventList {
    /// The length of `traceEvents`.
    pub numEvents: u64,
    /// An array of pointers to events.
    pub traceEvents: *mut *mut onnxTraceEvent,
}

/// What a graph declares of one input or output. The pointers are valid until the graph is released.
#[repr(C)]
#[derive(Debug)]
pub struct onnxGlowTensorInfo {
    /// The tensor's name in the model.
    pub name: *const c_char,
    /// An `ONNXIFI_DATATYPE_` constant.
    pub dataType: onnxEnum,
    /// The rank, or -1 if it is only known in a run.
    pub dimensions: i32,
    /// One size per dimension, -1 where it is only known in a run.
    pub shape: *const i64,
    /// The type and shape for people, with the names of symbolic sizes.
    pub description: *const c_char,
}

/// A host's loader of deferred weights. Its functions are called inside `onnxInitGraph`, on that call's thread, and
/// several graphs may be loading at once. Any status but success ends the loading.
#[repr(C)]
#[derive(Debug)]
pub struct onnxGlowWeightLoader {
    /// Goes to `open`.
    pub context: *mut c_void,
    /// Begins one graph's weights, and stores a cursor over them. `reader` is that graph's `deferredWeightReader`.
    /// `expected` has the name, type and shape of each weight, and stays valid until `close`.
    pub open: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            reader: *mut c_void,
            count: u32,
            expected: *const onnxTensorDescriptorV1,
            cursor: *mut *mut c_void,
        ) -> onnxStatus,
    >,
    /// Describes the next weight, in any order and in CPU memory, or leaves the name null after the last. What the
    /// descriptor points to must stay valid until the next call with this cursor.
    pub next: Option<unsafe extern "C" fn(cursor: *mut c_void, weight: *mut onnxTensorDescriptorV1) -> onnxStatus>,
    /// Called once for each successful `open`, also if the loading fails. May be null.
    pub close: Option<unsafe extern "C" fn(cursor: *mut c_void)>,
}

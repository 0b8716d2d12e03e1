//! The constants of the C interface, under the names that foxi's headers give them.

use super::types::{onnxBackendInfo, onnxBitfield, onnxEnum, onnxEventState, onnxStatus};

// Statuses.
pub const ONNXIFI_STATUS_SUCCESS: onnxStatus = 0x0000;
/// From a query: the buffer was null or too short, and the size needed has been stored.
pub const ONNXIFI_STATUS_FALLBACK: onnxStatus = 0x0001;
pub const ONNXIFI_STATUS_INVALID_ID: onnxStatus = 0x0101;
pub const ONNXIFI_STATUS_INVALID_SIZE: onnxStatus = 0x0102;
pub const ONNXIFI_STATUS_INVALID_POINTER: onnxStatus = 0x0103;
pub const ONNXIFI_STATUS_INVALID_PROTOBUF: onnxStatus = 0x0104;
pub const ONNXIFI_STATUS_INVALID_MODEL: onnxStatus = 0x0105;
pub const ONNXIFI_STATUS_INVALID_BACKEND: onnxStatus = 0x0106;
pub const ONNXIFI_STATUS_INVALID_GRAPH: onnxStatus = 0x0107;
pub const ONNXIFI_STATUS_INVALID_EVENT: onnxStatus = 0x0108;
pub const ONNXIFI_STATUS_INVALID_STATE: onnxStatus = 0x0109;
pub const ONNXIFI_STATUS_INVALID_NAME: onnxStatus = 0x010A;
pub const ONNXIFI_STATUS_INVALID_SHAPE: onnxStatus = 0x010B;
pub const ONNXIFI_STATUS_INVALID_DATATYPE: onnxStatus = 0x010C;
pub const ONNXIFI_STATUS_INVALID_MEMORY_TYPE: onnxStatus = 0x010D;
pub const ONNXIFI_STATUS_INVALID_MEMORY_LOCATION: onnxStatus = 0x010E;
pub const ONNXIFI_STATUS_INVALID_FENCE_TYPE: onnxStatus = 0x010F;
pub const ONNXIFI_STATUS_INVALID_PROPERTY: onnxStatus = 0x0110;
pub const ONNXIFI_STATUS_UNSUPPORTED_TAG: onnxStatus = 0x0201;
pub const ONNXIFI_STATUS_UNSUPPORTED_VERSION: onnxStatus = 0x0202;
pub const ONNXIFI_STATUS_UNSUPPORTED_OPERATOR: onnxStatus = 0x0203;
pub const ONNXIFI_STATUS_UNSUPPORTED_ATTRIBUTE: onnxStatus = 0x0204;
pub const ONNXIFI_STATUS_UNSUPPORTED_SHAPE: onnxStatus = 0x0205;
pub const ONNXIFI_STATUS_UNSUPPORTED_DATATYPE: onnxStatus = 0x0206;
pub const ONNXIFI_STATUS_UNSUPPORTED_MEMORY_TYPE: onnxStatus = 0x0207;
pub const ONNXIFI_STATUS_UNSUPPORTED_FENCE_TYPE: onnxStatus = 0x0208;
pub const ONNXIFI_STATUS_UNSUPPORTED_PROPERTY: onnxStatus = 0x0209;
pub const ONNXIFI_STATUS_UNIDENTIFIED_NAME: onnxStatus = 0x0301;
pub const ONNXIFI_STATUS_MISMATCHING_SHAPE: onnxStatus = 0x0302;
pub const ONNXIFI_STATUS_MISMATCHING_DATATYPE: onnxStatus = 0x0303;
pub const ONNXIFI_STATUS_NO_SYSTEM_MEMORY: onnxStatus = 0x0401;
pub const ONNXIFI_STATUS_NO_DEVICE_MEMORY: onnxStatus = 0x0402;
pub const ONNXIFI_STATUS_NO_SYSTEM_RESOURCES: onnxStatus = 0x0403;
pub const ONNXIFI_STATUS_NO_DEVICE_RESOURCES: onnxStatus = 0x0404;
pub const ONNXIFI_STATUS_BACKEND_UNAVAILABLE: onnxStatus = 0x0405;
pub const ONNXIFI_STATUS_INTERNAL_ERROR: onnxStatus = 0x0406;
pub const ONNXIFI_STATUS_FATAL_ERROR: onnxStatus = 0x0407;

// Event states.
pub const ONNXIFI_EVENT_STATE_INVALID: onnxEventState = 0;
pub const ONNXIFI_EVENT_STATE_NONSIGNALLED: onnxEventState = 0x16BD;
pub const ONNXIFI_EVENT_STATE_SIGNALLED: onnxEventState = 0x3395;

// Device types.
pub const ONNXIFI_DEVICE_TYPE_NPU: onnxEnum = 1;
pub const ONNXIFI_DEVICE_TYPE_DSP: onnxEnum = 2;
pub const ONNXIFI_DEVICE_TYPE_GPU: onnxEnum = 4;
pub const ONNXIFI_DEVICE_TYPE_CPU: onnxEnum = 8;
pub const ONNXIFI_DEVICE_TYPE_FPGA: onnxEnum = 16;
pub const ONNXIFI_DEVICE_TYPE_HETEROGENEOUS: onnxEnum = 32;

// Capabilities.
pub const ONNXIFI_CAPABILITY_THREAD_SAFE: onnxBitfield = 1;
pub const ONNXIFI_CAPABILITY_SYMBOLIC_BATCH_SIZE: onnxBitfield = 2;
pub const ONNXIFI_CAPABILITY_SYMBOLIC_SIZE_TENSORS: onnxBitfield = 4;
pub const ONNXIFI_CAPABILITY_VARIABLE_BATCH_SIZE: onnxBitfield = 8;
pub const ONNXIFI_CAPABILITY_VARIABLE_SIZE_OUTPUTS: onnxBitfield = 16;
pub const ONNXIFI_CAPABILITY_HOT_PLUGGABLE: onnxBitfield = 32;

// Information keys. Those from 30 up are optional.
pub const ONNXIFI_BACKEND_ONNXIFI_VERSION: onnxBackendInfo = 0;
pub const ONNXIFI_BACKEND_NAME: onnxBackendInfo = 1;
pub const ONNXIFI_BACKEND_VENDOR: onnxBackendInfo = 2;
pub const ONNXIFI_BACKEND_VERSION: onnxBackendInfo = 3;
pub const ONNXIFI_BACKEND_EXTENSIONS: onnxBackendInfo = 4;
pub const ONNXIFI_BACKEND_DEVICE: onnxBackendInfo = 5;
pub const ONNXIFI_BACKEND_DEVICE_TYPE: onnxBackendInfo = 6;
pub const ONNXIFI_BACKEND_ONNX_IR_VERSION: onnxBackendInfo = 7;
pub const ONNXIFI_BACKEND_OPSET_VERSION: onnxBackendInfo = 8;
pub const ONNXIFI_BACKEND_CAPABILITIES: onnxBackendInfo = 10;
pub const ONNXIFI_BACKEND_INIT_PROPERTIES: onnxBackendInfo = 11;
pub const ONNXIFI_BACKEND_MEMORY_TYPES: onnxBackendInfo = 12;
pub const ONNXIFI_BACKEND_GRAPH_INIT_PROPERTIES: onnxBackendInfo = 13;
pub const ONNXIFI_BACKEND_SYNCHRONIZATION_TYPES: onnxBackendInfo = 14;
pub const ONNXIFI_BACKEND_MEMORY_SIZE: onnxBackendInfo = 20;
pub const ONNXIFI_BACKEND_MAX_GRAPH_SIZE: onnxBackendInfo = 21;
pub const ONNXIFI_BACKEND_MAX_GRAPH_COUNT: onnxBackendInfo = 22;
pub const ONNXIFI_BACKEND_MACS_FP32: onnxBackendInfo = 30;
pub const ONNXIFI_BACKEND_MACS_FP16: onnxBackendInfo = 31;
pub const ONNXIFI_BACKEND_MEMORY_BANDWIDTH: onnxBackendInfo = 35;
pub const ONNXIFI_BACKEND_CPU_MEMORY_READ_BANDWIDTH: onnxBackendInfo = 36;
pub const ONNXIFI_BACKEND_CPU_MEMORY_WRITE_BANDWIDTH: onnxBackendInfo = 37;
pub const ONNXIFI_BACKEND_PCI_BUS_ID: onnxBackendInfo = 40;
pub const ONNXIFI_BACKEND_PCI_DEVICE_ID: onnxBackendInfo = 41;
pub const ONNXIFI_BACKEND_PCI_DOMAIN_ID: onnxBackendInfo = 42;
pub const ONNXIFI_BACKEND_DIRECTX_ID: onnxBackendInfo = 43;
pub const ONNXIFI_BACKEND_CUDA_INDEX: onnxBackendInfo = 44;
pub const ONNXIFI_BACKEND_OPENCL_PLATFORM_ID: onnxBackendInfo = 45;
pub const ONNXIFI_BACKEND_OPENCL_DEVICE_ID: onnxBackendInfo = 46;

// Data types, numbered as in ONNX's `TensorProto`.
pub const ONNXIFI_DATATYPE_UNDEFINED: onnxEnum = 0;
pub const ONNXIFI_DATATYPE_FLOAT32: onnxEnum = 1;
pub const ONNXIFI_DATATYPE_UINT8: onnxEnum = 2;
pub const ONNXIFI_DATATYPE_INT8: onnxEnum = 3;
pub const ONNXIFI_DATATYPE_UINT16: onnxEnum = 4;
pub const ONNXIFI_DATATYPE_INT16: onnxEnum = 5;
pub const ONNXIFI_DATATYPE_INT32: onnxEnum = 6;
pub const ONNXIFI_DATATYPE_INT64: onnxEnum = 7;
/// One byte each, 0 or 1. An addition of this library.
pub const ONNXIFI_DATATYPE_BOOL: onnxEnum = 9;
pub const ONNXIFI_DATATYPE_FLOAT16: onnxEnum = 10;
pub const ONNXIFI_DATATYPE_FLOAT64: onnxEnum = 11;
pub const ONNXIFI_DATATYPE_UINT32: onnxEnum = 12;
pub const ONNXIFI_DATATYPE_UINT64: onnxEnum = 13;
pub const ONNXIFI_DATATYPE_COMPLEX64: onnxEnum = 14;
pub const ONNXIFI_DATATYPE_COMPLEX128: onnxEnum = 15;
pub const ONNXIFI_DATATYPE_BFLOAT16: onnxEnum = 16;

// Memory types.
pub const ONNXIFI_MEMORY_TYPE_CPU: onnxEnum = 0;
pub const ONNXIFI_MEMORY_TYPE_CUDA_BUFFER: onnxEnum = 1;
pub const ONNXIFI_MEMORY_TYPE_OPENCL_BUFFER: onnxEnum = 2;
pub const ONNXIFI_MEMORY_TYPE_OPENGLES_TEXTURE_2D: onnxEnum = 4;
pub const ONNXIFI_MEMORY_TYPE_D3D_RESOURCE: onnxEnum = 8;

// Backend properties. Each key but the closing NONE is followed by a value.
pub const ONNXIFI_BACKEND_PROPERTY_NONE: u64 = 0;
pub const ONNXIFI_BACKEND_PROPERTY_OPTIMIZATION: u64 = 1;
pub const ONNXIFI_BACKEND_PROPERTY_LOG_LEVEL: u64 = 2;
pub const ONNXIFI_BACKEND_CUDA_STREAM: u64 = 4;
pub const ONNXIFI_BACKEND_OPENCL_CONTEXT: u64 = 8;

// Graph properties, which take no value.
pub const ONNXIFI_GRAPH_PROPERTY_NONE: u64 = 0;
pub const ONNXIFI_GRAPH_PROPERTY_AUTO_INSTRUMENT_NODES: u64 = 1;

// Optimization targets.
pub const ONNXIFI_OPTIMIZATION_HIGH_THROUGHPUT: u64 = 0;
pub const ONNXIFI_OPTIMIZATION_LOW_LATENCY: u64 = 1;
pub const ONNXIFI_OPTIMIZATION_LOW_POWER: u64 = 2;
pub const ONNXIFI_OPTIMIZATION_LOW_DELAY: u64 = 3;
/// Also a graph property: the model was compiled ahead of time.
pub const ONNXIFI_OPTIMIZATION_AOT: u64 = 4;

// Log levels.
pub const ONNXIFI_LOG_LEVEL_DEBUG: u64 = 1;
pub const ONNXIFI_LOG_LEVEL_INFO: u64 = 2;
pub const ONNXIFI_LOG_LEVEL_WARNING: u64 = 3;
pub const ONNXIFI_LOG_LEVEL_ERROR: u64 = 4;

// Fence types.
pub const ONNXIFI_SYNCHRONIZATION_EVENT: onnxEnum = 0;
pub const ONNXIFI_SYNCHRONIZATION_IMPLICIT: onnxEnum = 2;

// Structure tags.
pub const ONNXIFI_TAG_TENSOR_DESCRIPTOR_V1: i32 = 0x43DF_BF69;
pub const ONNXIFI_TAG_MEMORY_FENCE_V1: i32 = 0x23E0_8AAB;

/// The longest name of a trace event, without its NUL.
pub const ONNXIFI_TRACE_EVENT_NAME_SIZE: usize = 32;

// The header as C++, under the path that foxi's hosts include, with foxi's layouts and values.
#include <cstddef>

#include "foxi/onnxifi.h"
#include "foxi/onnxifi_ext.h"
#include "harness.h"

TEST(structures_have_the_layout_of_foxi) {
    CHECK_EQUAL(96, sizeof(onnxTensorDescriptorV1));
    CHECK_EQUAL(0, offsetof(onnxTensorDescriptorV1, tag));
    CHECK_EQUAL(8, offsetof(onnxTensorDescriptorV1, name));
    CHECK_EQUAL(16, offsetof(onnxTensorDescriptorV1, dataType));
    CHECK_EQUAL(24, offsetof(onnxTensorDescriptorV1, memoryType));
    CHECK_EQUAL(32, offsetof(onnxTensorDescriptorV1, dimensions));
    CHECK_EQUAL(40, offsetof(onnxTensorDescriptorV1, shape));
    CHECK_EQUAL(48, offsetof(onnxTensorDescriptorV1, quantizationAxis));
    CHECK_EQUAL(56, offsetof(onnxTensorDescriptorV1, quantizationParams));
    CHECK_EQUAL(64, offsetof(onnxTensorDescriptorV1, scales));
    CHECK_EQUAL(72, offsetof(onnxTensorDescriptorV1, biases));
    CHECK_EQUAL(80, offsetof(onnxTensorDescriptorV1, isOffline));
    CHECK_EQUAL(88, offsetof(onnxTensorDescriptorV1, buffer));
    CHECK_EQUAL(24, sizeof(onnxMemoryFenceV1));
    CHECK_EQUAL(8, offsetof(onnxMemoryFenceV1, type));
    CHECK_EQUAL(16, offsetof(onnxMemoryFenceV1, event));
    CHECK_EQUAL(64, sizeof(onnxTraceEvent));
    CHECK_EQUAL(33, offsetof(onnxTraceEvent, eventType));
    CHECK_EQUAL(40, offsetof(onnxTraceEvent, timestamp));
    CHECK_EQUAL(48, offsetof(onnxTraceEvent, tid));
    CHECK_EQUAL(56, offsetof(onnxTraceEvent, duration));
    CHECK_EQUAL(16, sizeof(onnxTraceEventList));
    CHECK_EQUAL(8, offsetof(onnxTraceEventList, traceEvents));
}

TEST(constants_have_the_values_of_foxi) {
    CHECK_EQUAL(0x43DFBF69, ONNXIFI_TAG_TENSOR_DESCRIPTOR_V1);
    CHECK_EQUAL(0x23E08AAB, ONNXIFI_TAG_MEMORY_FENCE_V1);
    CHECK_EQUAL(0x16BD, ONNXIFI_EVENT_STATE_NONSIGNALLED);
    CHECK_EQUAL(0x3395, ONNXIFI_EVENT_STATE_SIGNALLED);
    CHECK_EQUAL(0x110, ONNXIFI_STATUS_INVALID_PROPERTY);
    CHECK_EQUAL(0x209, ONNXIFI_STATUS_UNSUPPORTED_PROPERTY);
    CHECK_EQUAL(0x303, ONNXIFI_STATUS_MISMATCHING_DATATYPE);
    CHECK_EQUAL(0x407, ONNXIFI_STATUS_FATAL_ERROR);
}

TEST(functions_have_c_linkage_and_pointer_types) {
    onnxGetBackendIDsFunction get_ids = onnxGetBackendIDs;
    size_t count = 0;
    EXPECT(FALLBACK, get_ids(nullptr, &count));
}

// Serves the digit classifier to several threads that share one graph, each with its own batch size, and then
// traces one run.
//
//     serve digits/digits.onnx
#include <onnxifi.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <future>
#include <iostream>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr uint64_t side = 8, digits = 10;

void check(onnxStatus status) {
    if (status == ONNXIFI_STATUS_SUCCESS) return;
    size_t size = 0;
    onnxGlowGetLastError(nullptr, &size);
    std::vector<char> message(size);
    onnxGlowGetLastError(message.data(), &size);
    throw std::runtime_error(message.data());
}

// Any ONNXIFI handle, with the function that releases it.
using Handle = std::unique_ptr<void, onnxStatus (*)(void *)>;

Handle open_backend() {
    std::array<onnxBackendID, 32> fetched;
    size_t count = fetched.size();
    check(onnxGetBackendIDs(fetched.data(), &count));
    std::vector<Handle> ids;
    for (size_t i = 0; i < count; i++) ids.emplace_back(fetched[i], onnxReleaseBackendID);
    onnxBackend backend;
    check(onnxInitBackend(ids.at(1).get(), nullptr, &backend));
    return {backend, onnxReleaseBackend};
}

Handle load(const Handle &backend, const std::string &path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("cannot open " + path);
    std::string model(std::istreambuf_iterator<char>(file), {});
    onnxGraph graph;
    check(onnxInitGraph(backend.get(), nullptr, model.size(), model.data(), 0, nullptr, &graph, 0, nullptr));
    return {graph, onnxReleaseGraph};
}

onnxTensorDescriptorV1 describe(const char *name, const std::vector<uint64_t> &shape, std::vector<float> &values) {
    onnxTensorDescriptorV1 tensor{};
    tensor.tag = ONNXIFI_TAG_TENSOR_DESCRIPTOR_V1;
    tensor.name = name;
    tensor.dataType = ONNXIFI_DATATYPE_FLOAT32;
    tensor.memoryType = ONNXIFI_MEMORY_TYPE_CPU;
    tensor.dimensions = static_cast<uint32_t>(shape.size());
    tensor.shape = shape.data();
    tensor.buffer = reinterpret_cast<uintptr_t>(values.data());
    return tensor;
}

// Classifies a batch of upright strokes, and returns the digit seen in the last.
long classify_strokes(const Handle &graph, uint64_t batch, onnxTraceEventList *trace) {
    std::vector<float> images(batch * side * side), scores(batch * digits);
    for (size_t row = 0; row < batch * side; row++) images[row * side + 3] = images[row * side + 4] = 1;
    std::vector<uint64_t> images_shape{batch, 1, side, side}, scores_shape{batch, digits};
    auto input = describe("image", images_shape, images), output = describe("probabilities", scores_shape, scores);

    onnxMemoryFenceV1 fence{ONNXIFI_TAG_MEMORY_FENCE_V1, ONNXIFI_SYNCHRONIZATION_EVENT, nullptr};
    check(onnxSetIOAndRunGraph(graph.get(), 1, &input, 1, &output, &fence, trace));
    Handle done(fence.event, onnxReleaseEvent);
    check(onnxWaitEvent(done.get()));
    auto last = scores.end() - digits;
    return std::max_element(last, scores.end()) - last;
}

}  // namespace

int main(int argc, char **argv) try {
    if (argc != 2) throw std::runtime_error("usage: serve digits.onnx");
    Handle backend = open_backend(), graph = load(backend, argv[1]);

    std::vector<std::future<long>> answers;
    for (uint64_t batch = 1; batch <= 4; batch++) {
        answers.push_back(std::async(std::launch::async, classify_strokes, std::cref(graph), batch, nullptr));
    }
    for (size_t i = 0; i < answers.size(); i++)
        std::cout << "batch of " << i + 1 << ": digit " << answers[i].get() << '\n';

    onnxTraceEventList trace{};
    classify_strokes(graph, 16, &trace);
    for (uint64_t i = 0; i < trace.numEvents; i++) {
        std::cout << trace.traceEvents[i]->duration << " us\t" << trace.traceEvents[i]->eventName << '\n';
    }
    check(onnxReleaseTraceEvents(&trace));
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}

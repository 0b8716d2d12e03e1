"""ResNet-18 and DLRM with seeded weights, spelled as PyTorch exports them."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Sketch:
    def __init__(self):
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape, scale=None):
        scale = scale or np.prod(shape[1:]) ** -0.5
        return self.constant(self.random.standard_normal(shape, np.float32) * np.float32(scale))

    def apply(self, operator, *inputs, **attributes):
        self.nodes.append(helper.make_node(operator, inputs, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def linear(self, x, inputs, outputs):
        return self.apply("Gemm", x, self.weight(outputs, inputs), self.weight(outputs, scale=0.1), transB=1)

    def convolve(self, x, inputs, outputs, kernel, stride):
        weights = self.weight(outputs, inputs, kernel, kernel), self.weight(outputs, scale=0.1)
        return self.apply("Conv", x, *weights, strides=[stride] * 2, pads=[kernel // 2] * 4)

    def finish(self, feed, output):
        """Returns the serialized model, in which the first size of each input is free."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), ["batch", *x.shape[1:]])
            for name, x in feed.items()
        ]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", None])]
        graph = helper.make_graph(self.nodes, "sketch", inputs, outputs, self.weights)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def resnet18():
    s = Sketch()
    feed = {"image": s.random.standard_normal((1, 3, 224, 224), np.float32)}
    x = s.apply("Relu", s.convolve("image", 3, 64, 7, 2))
    x, channels = s.apply("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // channels
        branch = s.convolve(s.apply("Relu", s.convolve(x, channels, width, 3, stride)), width, width, 3, 1)
        shortcut = s.convolve(x, channels, width, 1, stride) if stride > 1 else x
        x, channels = s.apply("Relu", s.apply("Add", branch, shortcut)), width
    return s.finish(feed, s.linear(s.apply("Flatten", s.apply("GlobalAveragePool", x)), 512, 1000)), feed


def dlrm(tables=8, rows=1000, width=64):
    s = Sketch()
    bags = {f"indices_{table}": s.random.integers(rows, size=(16, 80)) for table in range(tables)}
    feed = {"dense": s.random.standard_normal((16, 13), np.float32), **bags}
    dense, second_axis = "dense", s.constant([1])
    for sizes in ((13, 512), (512, 256), (256, width)):
        dense = s.apply("Relu", s.linear(dense, *sizes))
    looked_up = [s.apply("Gather", s.weight(rows, width, scale=0.05), bag) for bag in bags]
    sums = [s.apply("ReduceSum", vectors, second_axis, keepdims=0) for vectors in looked_up]
    features = s.apply("Concat", *(s.apply("Unsqueeze", x, second_axis) for x in [dense, *sums]), axis=1)
    products = s.apply("Flatten", s.apply("MatMul", features, s.apply("Transpose", features, perm=[0, 2, 1])))
    lower = np.flatnonzero(np.tri(tables + 1, k=-1))
    x = s.apply("Concat", dense, s.apply("Gather", products, s.constant(lower), axis=1), axis=1)
    for sizes in ((width + len(lower), 512), (512, 256)):
        x = s.apply("Relu", s.linear(x, *sizes))
    return s.finish(feed, s.apply("Sigmoid", s.linear(x, 256, 1))), feed

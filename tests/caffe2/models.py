"""The image classifier and the recommender that the tests and the benchmark share."""

import numpy as np

from nets import Model

# For each sparse feature: the storage of its table, whether it has weights, and the type of its indices.
FLOAT_TABLES = [("float32", False, "int64"), ("float32", True, "int64"), ("float32", False, "int64")]
FUSED_TABLES = [("8bit", False, "int64"), ("8bit", True, "int32"), ("4bit", False, "int32"), ("4bit", True, "int64")]


def resnet(max_batch, size=32, widths=(16, 32, 64), blocks=1):
    m = Model(11, max_batch)
    x = m.batch_norm(m.conv(m.input("image", 3, size, size), 3, widths[0], 7, stride=2), widths[0])
    x = m.op("MaxPool", m.op("Relu", x, out=x), kernel=3, stride=2, pad=1, order="NCHW")
    channels = widths[0]
    for stage, width in enumerate(widths):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            y = m.batch_norm(m.conv(x, channels, width, 3, stride=stride), width)
            y = m.batch_norm(m.conv(m.op("Relu", y, out=y), width, width, 3), width, gain=0.4)
            if stride != 1:
                x = m.batch_norm(m.conv(x, channels, width, 1, bias=True, stride=stride), width, gain=0.5)
            x, channels = m.op("Relu", m.op("Sum", [x, y])), width
    x = m.op("AveragePool", x, global_pooling=1, order="NCHW")
    m.fc(x, channels, 40, out="logits")
    m.op("Softmax", "logits", out="classes")
    m.outputs = ["classes", "logits"]
    return m


def dlrm(tables, max_batch=16, max_seq=6, rows=500, width=16, hidden=64, seed=21):
    m = Model(seed, max_batch, max_seq)
    dense = m.mlp(m.input("dense", 13), [13, hidden, width])
    features = [dense] + [
        m.embedding(storage, rows + 7 * i, width, weighted, index_type)
        for i, (storage, weighted, index_type) in enumerate(tables)
    ]
    stack = m.op("Concat", features, out="features", extra=1, axis=1, add_axis=1)
    dots = m.op("Flatten", m.op("BatchMatMul", [stack, stack], trans_b=1), axis=1)
    n = len(features)
    pairs = np.array([i * n + j for i in range(n) for j in range(i)], np.int32)
    x = m.op("Concat", [dense, m.op("BatchGather", [dots, m.weight(pairs)])], extra=1, axis=1)
    x = m.mlp(x, [width + len(pairs), hidden, hidden // 2])
    m.op("Sigmoid", m.fc(x, hidden // 2, 1), out="click")
    m.outputs = ["click", "features"]
    return m

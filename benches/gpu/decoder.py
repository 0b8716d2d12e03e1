"""A seeded decoder with SmolLM2-360M's shapes and 4-bit weights, as an ONNX model and as a PyTorch module.

The ONNX model has the nodes that onnxruntime-genai's builder writes. Both forms hold the same numbers.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from ..samples import Array

BLOCK, POSITIONS, ROPE_BASE, EPSILON = 32, 2048, 1e5, 1e-5


def generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def blocks(name: str, columns: int, depth: int) -> tuple[Array, Array]:
    """The codes, two to a byte, and a scale for each block."""
    random = generator(name)
    codes = random.integers(0, 256, (columns, depth // BLOCK, BLOCK // 2), np.uint8)
    return codes, (random.uniform(-0.25, 0.25, codes.shape[:2]) / depth**0.5).astype(np.float32)


def matrix(name: str, columns: int, depth: int) -> Array:
    codes, scales = blocks(name, columns, depth)
    unpacked = np.stack([codes & 15, codes >> 4], -1).reshape(columns, -1, BLOCK)
    return ((np.float32(unpacked) - 8) * scales[..., None]).reshape(columns, depth)


@dataclass(frozen=True)
class Decoder:
    layers: int = 32
    heads: int = 15
    kv_heads: int = 5
    width: int = 64
    inner: int = 2560
    vocabulary: int = 49_152

    @property
    def hidden(self) -> int:
        return self.heads * self.width

    def products(self) -> dict[str, tuple[int, int]]:
        """The columns and depth of each matrix of a layer."""
        hidden, inner = self.hidden, self.inner
        attention = {"qkv": (hidden + 2 * self.kv_heads * self.width, hidden), "o": (hidden, hidden)}
        return attention | {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}

    def gains(self, name: str) -> Array:
        return np.asarray(generator(name).uniform(0.5, 1.5, self.hidden), np.float32)

    def as_onnx(self) -> bytes:
        angles = np.outer(np.arange(POSITIONS), ROPE_BASE ** -np.arange(0, 1, 2 / self.width))
        constants: dict[str, Any] = {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}
        constants |= {"one": 1, "ones": [1], "last": -1, "table_shape": [self.vocabulary, self.hidden // 2]}

        def product(y: str, x: str, name: str, columns: int, depth: int) -> str:
            constants[name], constants[f"{name}_scales"] = blocks(name, columns, depth)
            sizes = f"K={depth}, N={columns}, bits=4, block_size={BLOCK}, accuracy_level=4"
            return f"{y} = com.microsoft.MatMulNBits<{sizes}>({x}, {name}, {name}_scales)"

        def add_and_norm(normed: str, total: str, x: str, change: str, name: str) -> str:
            constants[name] = self.gains(name)
            operator = f"com.microsoft.SkipSimplifiedLayerNormalization<epsilon={EPSILON}>"
            return f"{normed}, , , {total} = {operator}({x}, {change}, {name})"

        constants["first_gains0"] = self.gains("first_gains0")
        nodes = [
            f"""used = ReduceSum<keepdims=0>(attention_mask, ones) ends = Sub(used, ones) lasts = Cast<to=6>(ends)
            shape = Shape(attention_mask) length = Gather(shape, one) total = Cast<to=6>(length)
            table = Reshape(head, table_shape)
            x0 = com.microsoft.GatherBlockQuantized<bits=4, block_size={BLOCK}>(table, input_ids, head_scales)
            n0 = SimplifiedLayerNormalization<axis=-1, epsilon={EPSILON}>(x0, first_gains0)"""
        ]
        sizes, heads = self.products(), f"num_heads={self.heads}, kv_num_heads={self.kv_heads}"
        for at in range(self.layers):
            nodes += [
                product(f"packed{at}", f"n{at}", f"qkv{at}", *sizes["qkv"]),
                f"""a{at}, "present.{at}.key", "present.{at}.value" =
                    com.microsoft.GroupQueryAttention<{heads}, do_rotary=1>(packed{at}, , ,
                    "past_key_values.{at}.key", "past_key_values.{at}.value", lasts, total, cos, sin)""",
                product(f"mixed{at}", f"a{at}", f"o{at}", *sizes["o"]),
                add_and_norm(f"m{at}", f"h{at}", f"x{at}", f"mixed{at}", f"second_gains{at}"),
                product(f"g{at}", f"m{at}", f"gate{at}", *sizes["gate"]),
                product(f"u{at}", f"m{at}", f"up{at}", *sizes["up"]),
                f"s{at} = Sigmoid(g{at}) silu{at} = Mul(g{at}, s{at}) gated{at} = Mul(silu{at}, u{at})",
                product(f"d{at}", f"gated{at}", f"down{at}", *sizes["down"]),
                add_and_norm(f"n{at + 1}", f"x{at + 1}", f"h{at}", f"d{at}", f"first_gains{at + 1}"),
            ]
        nodes += [
            f"final = Gather<axis=1>(n{self.layers}, last) final_row = Unsqueeze(final, ones)",
            product("logits", "final_row", "head", self.vocabulary, self.hidden),
        ]

        def caches(prefix: str, length: str) -> str:
            names = (f'"{prefix}.{at}.{part}"' for at in range(self.layers) for part in ("key", "value"))
            return ", ".join(f"float[batch_size, {self.kv_heads}, {length}, {self.width}] {name}" for name in names)

        model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
            decoder (int64[batch_size, tokens] input_ids, int64[batch_size, total_sequence_length] attention_mask,
                {caches("past_key_values", "past_sequence_length")})
            => (float[batch_size, 1, {self.vocabulary}] logits, {caches("present", "total_sequence_length")})
            {{ {" ".join(nodes)} }}""")
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
        return bytes(model.SerializeToString())

    def as_module(self) -> Any:
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        table = matrix("head", self.vocabulary, self.hidden)
        weights = {"lm_head": table, "model.embed_tokens": table, "model.norm": self.gains(f"first_gains{self.layers}")}
        for at in range(self.layers):
            own = {name: matrix(f"{name}{at}", *sizes) for name, sizes in self.products().items()}
            own["q"], own["k"], own["v"] = np.split(own["qkv"], [self.hidden, -self.kv_heads * self.width])
            layer = {f"self_attn.{name}_proj": own[name] for name in "qkvo"}
            layer |= {f"mlp.{name}_proj": own[name] for name in ("gate", "up", "down")}
            layer["input_layernorm"] = self.gains(f"first_gains{at}")
            layer["post_attention_layernorm"] = self.gains(f"second_gains{at}")
            weights |= {f"model.layers.{at}.{name}": values for name, values in layer.items()}
        sizes = {"hidden_size": self.hidden, "intermediate_size": self.inner, "vocab_size": self.vocabulary}
        counts = {"num_hidden_layers": self.layers, "num_attention_heads": self.heads}
        rest = {"num_key_value_heads": self.kv_heads, "rope_theta": ROPE_BASE, "rms_norm_eps": EPSILON}
        state = {f"{name}.weight": torch.from_numpy(values) for name, values in weights.items()}
        return LlamaForCausalLM.from_pretrained(None, config=LlamaConfig(**sizes, **counts, **rest), state_dict=state)

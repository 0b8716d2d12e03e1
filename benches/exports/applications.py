"""Speech, detection, recurrent and generative models, which lean on the less common operators."""

from pathlib import Path
from typing import Any

import onnx
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from .recipe import Call, Network


def kokoro(path: Path) -> None:
    """The hub's file, with three more outputs: pitch, energy and the vocoder's first upsampled features.

    The vocoder also takes the phases of a spectrum, and near-silent bins turn rounding into whole radians.
    ONNX Runtime's own waveform moves by 40% with its optimizer off, so only these can be compared.
    """
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    for name in ("/encoder/F0_proj/Conv", "/encoder/N_proj/Conv", "/decoder/decoder/generator/ups.0/ConvTranspose"):
        output = onnx.helper.make_tensor_value_info(f"{name}_output_0", onnx.TensorProto.FLOAT, [None] * 3)
        model.graph.output.append(output)
    onnx.save(model, path)


def whisper() -> Any:
    from transformers import WhisperForConditionalGeneration

    return WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


def whisper_encoder() -> Network:
    encoder = Call(whisper().model.encoder, lambda encoder, mel: encoder(mel).last_hidden_state)
    return Network(encoder, {"mel": torch.randn(1, 80, 3000)}, ["encoded"])


def whisper_decoder() -> Network:
    def decode(model: Any, ids: Tensor, encoded: Tensor) -> Any:
        return model.proj_out(model.model.decoder(ids, encoder_hidden_states=encoded, use_cache=False)[0])

    inputs = {"input_ids": torch.randint(50_000, (1, 8)), "encoded": torch.randn(1, 1500, 384)}
    return Network(Call(whisper(), decode), inputs, ["logits"], {"input_ids": {1: "length"}})


def detr() -> Network:
    from transformers import DetrForObjectDetection

    def detect(model: Any, image: Tensor) -> tuple[Tensor, Tensor]:
        found = model(image)
        return found.logits, found.pred_boxes

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Network(Call(model, detect), {"image": torch.randn(1, 3, 416, 640)}, ["logits", "boxes"])


def bilstm() -> Network:
    model = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)
    return Network(
        Call(model, lambda model, frames: model(frames)[0]), {"frames": torch.randn(1, 100, 128)}, ["output"]
    )


def distilgpt2() -> Network:
    """One graph for the prompt, where the cache is empty, and for each later token."""
    from transformers import AutoModelForCausalLM, DynamicCache

    def step(model: Any, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        result = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
        present: list[Any] = list(cache.layers)
        return result.logits, *(tensor for layer in present for tensor in (layer.keys, layer.values))

    slots = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    inputs = {
        "input_ids": torch.randint(50_000, (2, 3)),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
        **{f"past_key_values.{slot}": torch.randn(2, 12, 5, 64) for slot in slots},
    }
    symbols = {
        "input_ids": {0: "batch", 1: "length"},
        "attention_mask": {0: "batch", 1: "total_length"},
        "position_ids": {0: "batch", 1: "length"},
        **{f"past_key_values.{slot}": {0: "batch", 2: "past_length"} for slot in slots},
    }
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return Network(Call(model, step), inputs, ["logits", *(f"present.{slot}" for slot in slots)], symbols)

"""The models that the speed targets are stated on."""

from itertools import pairwise

import timm
import torch
from torch import Tensor, nn

from .recipe import Call, Network, with_plausible_weights


def imagenet_classifier(module: nn.Module) -> Network:
    return Network(module, {"image": torch.randn(1, 3, 224, 224)}, ["logits"])


def resnet18() -> Network:
    return imagenet_classifier(timm.create_model("resnet18.a1_in1k", pretrained=True))


def resnet50() -> Network:
    return imagenet_classifier(timm.create_model("resnet50.a1_in1k", pretrained=True))


def mobilenetv2() -> Network:
    return imagenet_classifier(timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True))


def vit(attention: str = "sdpa") -> Network:
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224", attn_implementation=attention)
    return imagenet_classifier(Call(model, lambda model, image: model(image).logits))


def minilm(attention: str = "sdpa") -> Network:
    """The PyTorch original of the hub's ONNX file, for trying other exporters on."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", attn_implementation=attention)
    ids = torch.randint(1000, 20000, (2, 9))
    mask = torch.ones_like(ids)
    mask[1, 6:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    return Network(
        Call(model, lambda model, *inputs: model(*inputs).last_hidden_state),
        inputs,
        ["last_hidden_state"],
        {name: {0: "batch", 1: "length"} for name in inputs},
    )


def perceptron(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Dlrm(nn.Module):
    """The recommender of Naumov et al. (2019): summed lookups, pairwise dot products and two perceptrons."""

    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(tables))
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.05)
        self.pairs = torch.tril_indices(tables + 1, tables + 1, offset=-1)
        self.bottom = perceptron(13, 512, 256, width)
        self.top = perceptron(width + self.pairs.shape[1], 512, 256, 1)

    def forward(self, dense: Tensor, *bags: Tensor) -> Tensor:
        dense = self.bottom(dense).relu()
        sums = [table(bag).sum(dim=1) for table, bag in zip(self.tables, bags, strict=True)]
        features = torch.stack([dense, *sums], dim=1)
        products = (features @ features.transpose(1, 2)).flatten(1)
        pairs = products.index_select(1, self.pairs[0] * features.shape[1] + self.pairs[1])
        return torch.sigmoid(self.top(torch.cat([dense, pairs], dim=1)))


def dlrm(rows: int = 200_000) -> Network:
    bags = {f"indices_{table}": torch.randint(rows, (64, 80)) for table in range(8)}
    return Network(with_plausible_weights(Dlrm(8, rows, 64)), {"dense": torch.randn(64, 13), **bags}, ["score"])


def mlp() -> Network:
    return Network(perceptron(64, 64, 64, 10), {"x": torch.randn(1, 64)}, ["y"])

"""The three models as seeded PyTorch modules, which every process builds alike."""

import torch
from torch import Tensor, nn

from ..exports.headline import Dlrm
from ..exports.recipe import Call, Network, with_plausible_weights
from .cases import Model


def inputs(model: Model, batch: int) -> dict[str, Tensor]:
    torch.manual_seed(batch)
    if model.name == "resnet50":
        side = 32 if model.tiny else 224
        return {"image": torch.randn(batch, 3, side, side)}
    if model.name == "minilm":
        ids = torch.randint(1000, (batch, 8 if model.tiny else 128))
        mask = torch.ones_like(ids)
        mask[-1, -2:] = 0
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    bags = {f"indices_{table}": torch.randint(table_rows(model), (batch, 80)) for table in range(8)}
    return {"dense": torch.randn(batch, 13), **bags}


def table_rows(model: Model) -> int:
    return 100 if model.tiny else 200_000


def resnet50(model: Model) -> nn.Module:
    from torchvision.models.resnet import Bottleneck, ResNet

    module = ResNet(Bottleneck, [1, 1, 1, 1], width_per_group=8) if model.tiny else ResNet(Bottleneck, [3, 4, 6, 3])
    with_plausible_weights(module)
    # Training leaves each residual branch small. At full size the network is chaotic and amplifies any rounding.
    for block in module.modules():
        if isinstance(block, Bottleneck):
            block.bn3.weight.data *= 0.2
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        module.train()(inputs(model, 4)["image"])
    return module


def minilm(model: Model) -> nn.Module:
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12, "num_hidden_layers": 6}
    if model.tiny:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    encoder = BertModel(BertConfig(attn_implementation="sdpa", **sizes), add_pooling_layer=False)
    return Call(with_plausible_weights(encoder), last_hidden_state)


def last_hidden_state(encoder: nn.Module, *tokens: Tensor) -> Tensor:
    return encoder(*tokens).last_hidden_state


def dlrm(model: Model) -> nn.Module:
    module = with_plausible_weights(Dlrm(8, table_rows(model), 64))
    # As a buffer, the table of pairs follows the module to the device.
    module.register_buffer("pairs", vars(module).pop("pairs"))
    return module


def build(model: Model) -> Network:
    sample = inputs(model, 2)
    torch.manual_seed(0)
    module = {"resnet50": resnet50, "minilm": minilm, "dlrm": dlrm}[model.name](model)
    return Network(module.eval(), sample, ["output"], {name: {0: "batch"} for name in sample})

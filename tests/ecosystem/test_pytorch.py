"""`torch.compile` against eager PyTorch."""

import copy
import gc
import logging
import weakref

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import glow_onnxifi
from benches.on_pytorch import bert_inputs
from glow_onnxifi.pytorch import backend
from glow_onnxifi.pytorch.packed import Packed
from glow_onnxifi.pytorch.region import Region

pytestmark = pytest.mark.filterwarnings("error:glow_onnxifi leaves")


@pytest.fixture(autouse=True)
def fresh(caplog):
    caplog.set_level(logging.INFO, "glow_onnxifi")
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def runs(monkeypatch):
    """The regions that have given a result on the library, once for each time."""
    record, run = [], Region.run
    monkeypatch.setattr(Region, "run", lambda self, *arguments: (run(self, *arguments), record.append(self))[0])
    return record


@pytest.fixture
def loads(monkeypatch):
    """A weak reference to each session that is made."""
    record, load = [], Packed.load

    def recorded(self, *arguments):
        load(self, *arguments)
        record.append(weakref.ref(self.session))

    monkeypatch.setattr(Packed, "load", recorded)
    return record


def check(compiled, eager, *inputs):
    assert_close(compiled(*inputs), eager(*inputs), atol=1e-4, rtol=1e-4)


def left_to_pytorch(caplog):
    return [target for record in caplog.records if record.module == "compiler" for target in record.args[2]]


@torch.library.custom_op("tests::reverse_rows", mutates_args=())
def reverse_rows(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy()[::-1].copy())


reverse_rows.register_fake(lambda x: x.new_empty(x.shape))


def test_resnet18(runs, caplog):
    model = torchvision.models.resnet18().eval()
    compiled = torch.compile(model, backend=backend)
    for _ in range(2):
        check(compiled, model, torch.randn(1, 3, 64, 64))
    assert len(runs) == 2
    assert left_to_pytorch(caplog) == []


def check_bert(model, runs, loads):
    compiled = torch.compile(model.eval(), backend=backend, dynamic=True)
    for batch, length in [(2, 9), (3, 17), (5, 4)]:
        check(compiled, model, *bert_inputs(batch, length))
    assert (len(runs), len(loads)) == (3, 1)
    assert len(loads[0]().get_inputs()) == 2
    assert "Attention" in loads[0]().describe()


def test_small_bert_from_a_checkpoint(runs, loads, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)
    check_bert(transformers.AutoModel.from_pretrained(tmp_path), runs, loads)


@pytest.mark.slow
def test_minilm(runs, loads):
    check_bert(transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), runs, loads)


def test_unsupported_operator_in_the_middle(runs, loads, caplog):
    first, second = nn.Linear(8, 12), nn.Linear(6, 3)

    def model(x):
        return second(reverse_rows(first(x).relu()).view(x.shape[0] * 2, 6)).softmax(-1)

    compiled = torch.compile(model, backend=backend, dynamic=True)
    for batch in (2, 5, 33):
        check(compiled, model, torch.randn(batch, 8))
    assert (len(runs), len(loads)) == (6, 2)
    assert left_to_pytorch(caplog) == ["tests.reverse_rows.default"]


def test_gradients_stay_in_pytorch(runs):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    compiled = torch.compile(lambda x: model(x).tanh(), backend=backend)
    for step in range(3):
        with torch.enable_grad():
            compiled(x).sum().backward()
            assert_close(model.weight.grad, torch.autograd.grad(model(x).tanh().sum(), model.weight)[0])
        assert len(runs) == step
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
        assert_close(compiled(x), model(x).tanh())


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data[1, 2].add_(1),
    "through numpy": lambda layer: layer.weight.detach().numpy().__imul__(2),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(4, 4)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(4, 4))),
    "state": lambda layer: layer.load_state_dict(nn.Linear(4, 4).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights(change, runs, loads):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    functions = [lambda x: layer(x).relu(), lambda x: layer(x) + 1]
    compiled = [torch.compile(function, backend=backend) for function in functions]
    for _ in range(6):
        for pair in zip(compiled, functions, strict=True):
            check(*pair, x)
        CHANGES[change](layer)
    assert len(runs) == 12
    assert len(loads) <= 8, "a weight that keeps changing becomes an input"


def test_weights_shared_with_numpy_or_mapped(runs, tmp_path):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    torch.save(layer.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", mmap=True)
    layer.load_state_dict(state, assign=True)
    bias = torch.randn(4).numpy()
    layer.bias.data = torch.from_numpy(bias)
    compiled = torch.compile(lambda x: layer(x), backend=backend)
    for change in (lambda: None, lambda: bias.fill(3), lambda: state["weight"].fill_(2)):
        change()
        assert_close(compiled(x), x @ state["weight"].T + torch.tensor(bias))
    assert len(runs) == 3


def test_alike_modules_share_a_graph_but_no_weights(loads):
    layers, x = [nn.Linear(4, 4) for _ in range(4)], torch.randn(2, 4)
    compiled = torch.compile(lambda layer, x: layer(x), backend=backend)
    for position in [0, 1, 2, 3] * 2:
        assert_close(compiled(layers[position], x), layers[position](x))
        copy.deepcopy(layers[position]).weight.zero_()
        layers[position].weight.data_ptr()
    assert len(loads) == 4
    layers.pop()
    gc.collect()
    assert loads[3]() is None


def test_layouts_aliases_and_mutations(runs):
    convolution = nn.Conv2d(3, 4, 3)

    def model(x, total):
        y = convolution(x).relu()
        total.add_(y.sum())
        return y, y[:, 1], y.as_strided((2, 2), (1, 3))

    x, totals = torch.randn(2, 3, 6, 6).to(memory_format=torch.channels_last), torch.zeros(2, 1)
    ours, theirs = torch.compile(model, backend=backend)(x, totals[0]), model(x, totals[1])
    ours[0].add_(1), theirs[0].add_(1)
    assert_close(ours, theirs, check_stride=True)
    assert_close(totals[0], totals[1])
    assert runs


def test_tensors_are_not_copied(monkeypatch):
    seen, run = [], glow_onnxifi.InferenceSession.run

    def recorded(self, names, feed):
        outputs = run(self, names, feed)
        seen.extend((array.ctypes.data, array.flags.c_contiguous) for array in [*feed.values(), *outputs])
        return outputs

    monkeypatch.setattr(glow_onnxifi.InferenceSession, "run", recorded)
    x = torch.randn(4, 5).T
    y = torch.compile(lambda x: x.sin() * 2, backend=backend)(x)
    assert seen == [(x.data_ptr(), True), (y.data_ptr(), True)]


def masked_attention(x):
    heads = x[None, None]
    return functional.scaled_dot_product_attention(heads, heads, heads, torch.ones(6, 6).tril(-1).bool()) + 1


CASES = {
    "promotion": lambda x: (x > 0) * 2 + x.long() / 3 + x.double(),
    "sizes": lambda x: x * -(-x.shape[0] // 4) + torch.arange(x.shape[0])[:, None],
    "bfloat16": lambda x: x.bfloat16().relu(),
    "random": lambda x: functional.dropout(x.exp(), 0.5) + torch.rand_like(x),
    "a row that attends to nothing": masked_attention,
    "several results": lambda x: (*x.max(dim=1), *x.exp().split(2, dim=1), x.clone()),
}


@pytest.mark.parametrize("case", CASES)
def test_operators(case, runs):
    x, results = torch.randn(6, 4) * 3, []
    for function in (torch.compile(CASES[case], backend=backend, dynamic=True), CASES[case]):
        torch.manual_seed(1)
        results.append(function(x))
    assert_close(*results, atol=1e-5, rtol=1e-5)
    assert runs


def test_bad_input_raises_what_pytorch_raises():
    table = nn.Embedding(4, 2)
    compiled = torch.compile(lambda ids: table(ids) * 2, backend=backend)
    with pytest.raises(IndexError):
        compiled(torch.tensor([1, 4]))
    assert_close(compiled(torch.tensor([1, 3])), table.weight[[1, 3]] * 2)


def test_wrong_option():
    with pytest.raises(Exception, match="num_thread"):
        torch.compile(lambda x: x + 1, backend=backend, options={"num_thread": 1})(torch.ones(2))

"""`load_into(target)` gives what `target.load_state_dict(tsf.load(...))` gives."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

import tensorstore_fmt as tsf
from tensorstore_fmt.frameworks import torch as framework
from tensorstore_fmt.restore import tensors
from tests.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")


class Cached(nn.Linear):
    """It derives a buffer from what it loads."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("twice", 2 * self.weight.detach(), persistent=False)

    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.twice = 2 * self.weight.detach()


class Blending(nn.Linear):
    """What it loads depends on what it held, and is another view of the stored tensor."""

    def _load_from_state_dict(self, state, prefix, *arguments):
        state[f"{prefix}bias"] = (state[f"{prefix}bias"] + self.bias.detach()) / 2
        state[f"{prefix}weight"] = state[f"{prefix}weight"].t()
        super()._load_from_state_dict(state, prefix, *arguments)


class Overriding(nn.Linear):
    def load_state_dict(self, state):
        self.loaded = [*getattr(self, "loaded", ()), sorted(state)]
        super().load_state_dict({name: -value for name, value in state.items()})


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        self.loaded = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *arguments)


class Renamed(nn.Linear):
    """It reads the files of an older release, which called its bias "beta"."""

    def _load_from_state_dict(self, state, prefix, *arguments):
        if f"{prefix}beta" in state:
            state[f"{prefix}bias"] = state.pop(f"{prefix}beta")
        super()._load_from_state_dict(state, prefix, *arguments)


class Queue(nn.Identity):
    """Its buffer grows with each batch, and it takes any length."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0, 4))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x.detach()])
        return x

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.seen = state[f"{prefix}seen"].clone()
        super()._load_from_state_dict(state, prefix, *arguments)


class OwnParameter(nn.Parameter):
    pass


def hooked():
    def before(module, state, prefix, *_):
        state[f"{prefix}0.bias"] = state[f"{prefix}0.bias"] + 1

    def after(module, keys):
        module.loaded = [*getattr(module, "loaded", ()), module.weight.sum().item()]

    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4))
    model[0].register_load_state_dict_pre_hook(before)
    model[1].register_load_state_dict_post_hook(after)
    return model


def quantization_aware():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model.train())


def with_own_parameter():
    model = nn.Linear(4, 4)
    model.weight = OwnParameter(model.weight.data)
    return model


def tied_to_a_loader():
    model = nn.Sequential(nn.Linear(4, 4), Cached())
    model[0].weight = model[1].weight
    return model


MODULES = {
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
    "lstm": lambda: nn.LSTM(4, 4, 2),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "pruned": lambda: prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5),
    "checkpointed": lambda: nn.Sequential(checkpoint_wrapper(nn.Sequential(Cached(), Queue()))),
    "compiled": lambda: torch.compile(Cached(), backend="eager"),
    "averaged": lambda: optim.swa_utils.AveragedModel(Cached()),
    "quantization-aware": quantization_aware,
    "cache": lambda: nn.Sequential(nn.Linear(4, 4), Cached()),
    "blend": lambda: nn.Sequential(Blending(4, 4), nn.Linear(4, 4)),
    "override": lambda: Overriding(4, 4),
    "version": lambda: nn.Sequential(Versioned(4, 4)),
    "queue": lambda: nn.Sequential(nn.Linear(4, 4), Queue()),
    "hooks": hooked,
    "parameter subclass": with_own_parameter,
    "tie": tied_to_a_loader,
}


def twins(make):
    """Two equal objects. A deep copy would share hooks' closures, and some cannot be copied."""
    for _ in range(2):
        torch.manual_seed(1)
        yield make()


def all_of(module):
    """The state dict, and what it leaves out."""
    noted = [getattr(part, "loaded", None) for part in module.modules()]
    return [dict(module.state_dict()), dict(module.named_buffers()), noted]


@pytest.mark.parametrize("name", MODULES)
def test_a_module_ends_as_torch_would_leave_it(path, name):
    source = MODULES[name]()
    (source._orig_mod if name == "compiled" else source)(torch.randn(3, 4))
    tsf.save(source, path)
    ours, torchs = twins(MODULES[name])
    tsf.load_into(ours, path)
    torchs.load_state_dict(tsf.load(path))
    assert_same(all_of(ours), all_of(torchs))


def test_a_transformers_model_with_ties_ends_as_torch_would_leave_it(path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, bos_token_id=0, eos_token_id=0)
    tsf.save(GPT2LMHeadModel(config), path)
    ours, torchs = twins(lambda: GPT2LMHeadModel(config))
    tsf.load_into(ours, path)
    torchs.load_state_dict(tsf.load(path))
    assert_same(all_of(ours), all_of(torchs))


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_a_modules_own_code_renames_and_sees_its_version_also_under_a_wrapper(path, wrap):
    state = nn.Sequential(nn.Linear(4, 4), Versioned(4, 4), nn.BatchNorm1d(4)).state_dict()
    state["0.beta"] = state.pop("0.bias")
    del state["2.num_batches_tracked"], state._metadata["2"]
    tsf.save(state, path)
    ours, torchs = twins(lambda: nn.Sequential(Renamed(4, 4), Versioned(4, 4), nn.BatchNorm1d(4)))
    tsf.load_into(wrap(ours), path)
    torchs.load_state_dict(tsf.load(path))
    assert_same(all_of(ours), all_of(torchs))


def test_a_post_hook_can_excuse_a_name(path):
    tsf.save({"weight": torch.ones(4, 4), "old": 1}, path)
    model = nn.Linear(4, 4)
    model.register_load_state_dict_post_hook(lambda _, keys: [k.clear() for k in keys] and None)
    tsf.load_into(model, path)
    assert model.weight.eq(1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"1.weight": torch.ones(5, 4)}, "size mismatch for 1.weight"),
        ({"1.gamma": torch.ones(4)}, "1.gamma: not in the target"),
        ({"1.bias": torch.ones(4).double()}, r"float64\[4\], the target float32\[4\]"),
    ],
)
def test_what_a_modules_own_code_refuses_is_a_mismatch_that_changes_nothing(path, change, message):
    def make():
        return {"other": torch.randn(2), "model": nn.Sequential(nn.Linear(4, 4), Cached(), Queue())}

    source, target = make(), make()
    source["model"](torch.randn(3, 4))
    tsf.save(source | {"model": source["model"].state_dict() | change}, path)
    before = copy.deepcopy([target["other"], all_of(target["model"])])
    with pytest.raises(tsf.Mismatch, match=message):
        tsf.load_into(target, path)
    assert_same([target["other"], all_of(target["model"])], before)


def test_a_module_with_its_own_code_is_filled_from_the_meta_device(path):
    tsf.save(source := nn.Sequential(nn.Linear(4, 4), Cached()), path)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), Cached())
    held = list(model.parameters())
    tsf.load_into(model, path)
    assert_same(all_of(model), all_of(source))
    assert all(old is new for old, new in zip(held, model.parameters(), strict=True))


class Scaled(nn.Linear):
    """Like bitsandbytes' layers, it saves entries that it does not load."""

    def __init__(self):
        super().__init__(4, 4)
        self.scale, self.count = torch.rand(2), float(torch.rand(()))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination |= {f"{prefix}scale": self.scale, f"{prefix}count": torch.tensor(self.count)}


def test_entries_that_a_module_saves_and_does_not_load_are_filled_or_named(path):
    tsf.save(source := Scaled(), path)
    with pytest.warns(UserWarning, match="from .*: count: the module saves it, and does not load"):
        tsf.load_into(target := Scaled(), path)
    assert_same([target.weight, target.scale], [source.weight, source.scale])


def test_a_computed_entry_of_another_length_is_named_and_the_rest_is_loaded(path):
    source, target = Scaled(), Scaled()
    source.scale, target.count = torch.rand(3), source.count
    tsf.save(source, path)
    with pytest.warns(UserWarning, match="from .*: scale: the module saves it, and does not load"):
        tsf.load_into(target, path)
    assert_same(target.weight, source.weight)


def test_only_a_submodule_with_its_own_code_takes_new_memory(path, monkeypatch):
    def job():
        model = nn.Sequential(checkpoint_wrapper(nn.Linear(4, 9)), nn.BatchNorm1d(9))
        model.append(nn.Linear(9, 4)).append(Cached())
        model.register_load_state_dict_post_hook(lambda *_: None)
        return [model, trained(optim.AdamW(model.parameters()))]

    tsf.save(job(), path)
    target, shapes, allocate = job(), [], framework.allocate
    monkeypatch.setattr(framework, "allocate", lambda *a: shapes.append(a[0]) or allocate(*a))
    monkeypatch.setattr(tensors, "empty_like", lambda *_: pytest.fail("a second copy"))
    tsf.load_into(target, path)
    assert [shape for shape in shapes if shape] == [(4, 4), (4,)]


class Lookahead(optim.Optimizer):
    """Like timm's, it wraps another optimizer and never runs `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.base = optim.AdamW(parameters, lr=0.05)
        self.param_groups, self.defaults = self.base.param_groups, self.base.defaults
        self.state = {}

    def zero_grad(self):
        self.base.zero_grad()

    def step(self, closure=None):
        self.base.step(closure)

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)
        self.param_groups = self.base.param_groups


class Nesting(optim.SGD):
    """Its state dict has a form of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.05, momentum=0.5)
        self.count = 0

    def step(self, closure=None):
        self.count += 1
        super().step(closure)
        self.param_groups[0]["params"][0].data.mul_(1 - 0.01 * self.count)

    def state_dict(self):
        return {"inner": super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])
        self.count = state["count"]


class Counting(optim.Adam):
    """Like MADGRAD, it has state that belongs to no parameter."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.state["k"] = 0

    def step(self, closure=None):
        self.state["k"] = self.state["k"] + torch.ones(1)
        super().step(closure)
        self.param_groups[0]["params"][0].data.mul_(1 - 0.01 * self.state["k"])

    def __setstate__(self, state):
        optim.Optimizer.__setstate__(self, state)


def with_hooks(parameters):
    def before(optimizer, state):
        return state | {
            "state": {n: s | {"exp_avg": -s["exp_avg"]} for n, s in state["state"].items()}
        }

    def after(optimizer):
        optimizer.loaded = [state["exp_avg"].clone() for state in optimizer.state.values()]

    optimizer = optim.Adam(parameters)
    optimizer.register_load_state_dict_pre_hook(before)
    optimizer.register_load_state_dict_post_hook(after)
    return optimizer


OPTIMIZERS = {
    **{
        name: getattr(optim, name)
        for name in "ASGD Adadelta Adafactor Adagrad Adam Adamax LBFGS NAdam RAdam Rprop".split()  # noqa: SIM905
    },
    "SGD": lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9),
    "RMSprop": lambda parameters: optim.RMSprop(parameters, momentum=0.5, centered=True),
    "fused AdamW": lambda parameters: optim.AdamW(parameters, amsgrad=True, fused=True),
    "tensor rate": lambda parameters: optim.AdamW(parameters, torch.tensor(0.1)),
    "Muon": lambda parameters: optim.Muon([p for p in parameters if p.ndim == 2]),
    "wrapper": Lookahead,
    "own form": Nesting,
    "global state": Counting,
    "hooks": with_hooks,
}


def trained(optimizer, steps=2):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]

    def closure():
        optimizer.zero_grad()
        (loss := sum((parameter - 1).pow(4).sum() for parameter in parameters)).backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return optimizer


@pytest.mark.parametrize("used", [0, 1], ids=["fresh", "used"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_ends_as_torch_would_leave_it_and_takes_the_same_steps(path, name, used):
    def make():
        return OPTIMIZERS[name](nn.Linear(4, 3).parameters())

    def everything(optimizer):
        weights = [p.detach() for p in optimizer.param_groups[0]["params"]]
        return [optimizer.state_dict(), getattr(optimizer, "loaded", None), weights]

    tsf.save(trained(make()), path)
    ours, torchs = twins(lambda: trained(make(), used))
    tsf.load_into(ours, path)
    torchs.load_state_dict(tsf.load(path))
    assert_same(everything(ours), everything(torchs))
    assert_same(everything(trained(ours)), everything(trained(torchs)))


def test_hooks_see_state_that_keeps_its_dtype_and_its_strings(path):
    source = trained(optim.Adam(nn.Linear(4, 3).bfloat16().parameters()))
    for state in source.state.values():
        state |= {"exp_avg": torch.randn(state["exp_avg"].shape), "kind": "wide"}
    tsf.save(source, path)
    tsf.load_into(target := with_hooks(nn.Linear(4, 3).bfloat16().parameters()), path)
    assert_same(target.loaded, [-state["exp_avg"] for state in source.state.values()])
    assert [state["kind"] for state in target.state.values()] == ["wide"] * 2


def test_a_pre_hook_can_adapt_a_state_that_does_not_fit(path):
    def first_only(optimizer, state):
        state["param_groups"][0]["params"].pop()
        state["state"].pop(1)

    tsf.save(source := trained(optim.Adam(nn.Linear(4, 3).parameters())), path)
    target = optim.Adam([nn.Linear(4, 3).weight])
    target.register_load_state_dict_pre_hook(first_only)
    tsf.load_into(target, path)
    assert_same(target.state_dict()["state"], {0: source.state_dict()["state"][0]})

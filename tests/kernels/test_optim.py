"""`FusedAdam` against `torch.optim.Adam` and `torch.lerp` in float64."""

import copy
import pickle

import pytest
import torch

from allaprima.kernels import FusedAdam, dispatch, fused_conv2d
from tests.kernels.helpers import DEVICE, assert_compiles, randn

SHAPES = [(), (3,), (5, 1700), (6, 5, 3, 3), (0,)]


def create_parameter(shape, seed=0):
    x = randn(*shape, seed=seed)
    return (x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x).requires_grad_()


def set_gradients(parameters, seed, scale=1.0):
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter).copy_(scale * randn(*parameter.shape, seed=seed))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("betas", [(0.0, 0.999), (0.5, 0.9)])
def test_steps_and_averages_equal_the_reference(betas, backend):
    actual = [create_parameter(shape) for shape in [*SHAPES, (9,)]]  # the last one is averaged but not optimized
    expected = [parameter.detach().double().requires_grad_() for parameter in actual]
    averages, expected_averages = ([torch.ones_like(p) for p in group[1:]] for group in (actual, expected))
    options = {"lr": 0.1, "betas": betas, "weight_decay": 0.3}
    optimizer, reference = (
        FusedAdam(actual[:-1], **options, backend=backend),
        torch.optim.Adam(expected[:-1], **options),
    )
    for step in range(1, 4):
        set_gradients(actual + expected, step)
        optimizer.step(ema=list(zip(averages, actual[1:], strict=True)), ema_weight=0.25)
        reference.step()
        expected_averages = [a.lerp(p.detach(), 0.25) for a, p in zip(expected_averages, expected[1:], strict=True)]
    torch.testing.assert_close(actual + averages, expected + expected_averages, rtol=1e-5, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_overflow_skips_the_update_but_not_the_average(backend):
    parameter, average, expected = create_parameter((7,)), torch.zeros(7, device=DEVICE), create_parameter((7,))
    optimizer, scaler = FusedAdam([parameter], 0.1, weight_decay=0.5, backend=backend), torch.GradScaler(DEVICE, 1024.0)
    reference, initial = torch.optim.Adam([expected], 0.1, weight_decay=0.5), parameter.detach().clone()
    for factor in (torch.inf, 1.0):
        set_gradients([parameter], 1, factor * scaler.scale(torch.ones((), device=DEVICE)))
        scaler.step(optimizer, ema=[(average, parameter)], ema_weight=0.5)
        scaler.update()
    set_gradients([expected], 1)
    reference.step()
    torch.testing.assert_close((parameter, average), (expected, initial / 4 + expected / 2))
    assert optimizer.state[parameter]["step"] == 1


@pytest.fixture(params=["triton", "torch"])
def create_optimizers(request, monkeypatch):
    """Returns `FusedAdam` and `torch.optim.Adam` on equal parameters. "triton" is the choice of "auto" on a GPU."""
    monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "disabled" * (request.param == "torch"))

    def create(make_params=list, **options):
        options = {"lr": 0.1, "weight_decay": 0.3} | options
        return [
            optimizer_class(make_params(list(map(create_parameter, SHAPES))), **copy.deepcopy(options))
            for optimizer_class in (FusedAdam, torch.optim.Adam)
        ]

    return create


def list_parameters(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def run_step(optimizers, seed, selection=slice(None)):
    for optimizer in optimizers:
        optimizer.zero_grad()
        set_gradients(list_parameters(optimizer)[selection], seed)
        optimizer.step()


def assert_optimizers_equal(optimizers):
    actual, expected = ((list_parameters(x), x.state_dict()["state"]) for x in optimizers)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_device=False)
    assert optimizers[0].state_dict()["param_groups"] == optimizers[1].state_dict()["param_groups"]


@pytest.mark.parametrize(
    "options",
    [
        {"betas": (0.0, 0.99)},
        {"amsgrad": True},
        {"maximize": True},
        {"decoupled_weight_decay": True},
        {"foreach": True},
        {"lr": torch.tensor(0.1)},
        {"make_params": lambda x: [{"params": x[:2], "lr": 0.5}, {"params": x[2:], "betas": (0.3, 0.5)}]},
        {"make_params": lambda x: [(str(index), parameter) for index, parameter in enumerate(x)]},
        {"make_params": lambda x: [x[2].detach()[:, ::2].requires_grad_(), x[1].detach().double().requires_grad_()]},
        {"make_params": lambda x: [torch.complex(x[1], -x[1]).detach().requires_grad_()]},
    ],
)
def test_options_equal_adam(create_optimizers, options):
    optimizers = create_optimizers(**options)
    assert_optimizers_equal(optimizers)
    for seed in range(3):
        run_step(optimizers, seed)
    assert_optimizers_equal(optimizers)


def test_added_group_and_missing_gradients_equal_adam(create_optimizers):
    optimizers = create_optimizers()
    run_step(optimizers, 0, slice(2))
    for optimizer in optimizers:
        optimizer.add_param_group({"params": [create_parameter((11,))], "eps": 0.1})
    for seed, selection in enumerate([slice(None), slice(0), slice(4, 5), slice(1, None)]):
        run_step(optimizers, seed, selection)
        assert_optimizers_equal(optimizers)


def test_closure_hooks_and_scheduler_equal_adam(create_optimizers):
    optimizers, records = create_optimizers(betas=(0.0, 0.99)), ([], [])
    for optimizer, record in zip(optimizers, records, strict=True):

        def compute_loss(optimizer=optimizer):
            optimizer.zero_grad()
            loss = sum(parameter.sin().sum() for parameter in list_parameters(optimizer))
            loss.backward()
            return loss

        optimizer.register_step_post_hook(lambda *_, record=record: record.append(0))
        scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2, base_momentum=0.0, max_momentum=0.5)
        for _ in range(4):
            record.append(optimizer.step(compute_loss).item())
            scheduler.step()
    assert records[0] == pytest.approx(records[1], rel=1e-4)
    assert_optimizers_equal(optimizers)


def test_state_moves_between_optimizers_layouts_and_copies(create_optimizers):
    optimizers = create_optimizers()
    run_step(optimizers, 0)
    states = [copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers]
    for optimizer, state in zip(optimizers, reversed(states), strict=True):
        state["state"][3] = {key: value.contiguous().cpu() for key, value in state["state"][3].items()}
        optimizer.load_state_dict(state)
    optimizers = pickle.loads(pickle.dumps(optimizers))
    for optimizer in optimizers:
        for parameter in list_parameters(optimizer):
            parameter.grad = randn(*parameter.shape, seed=1)  # contiguous, unlike the channels-last parameter
        optimizer.step()
    assert_optimizers_equal(optimizers)


@pytest.mark.parametrize("stride", [1, 2])
def test_gradient_scaler_equals_adam(create_optimizers, stride):
    optimizers = create_optimizers(lambda x: [x[2].detach()[:, ::stride].requires_grad_()])
    for optimizer in optimizers:
        scaler = torch.GradScaler(DEVICE, 8.0)
        for factor in (1.0, torch.inf, 1.0):
            set_gradients(list_parameters(optimizer), 1, scaler.scale(torch.tensor(factor, device=DEVICE)))
            scaler.step(optimizer)
            scaler.update()
    assert_optimizers_equal(optimizers)
    torch.testing.assert_close(*(list_parameters(optimizer)[0].grad for optimizer in optimizers))


def test_averages_of_one_source_and_of_aliases_follow_the_update(create_optimizers):
    optimizer = create_optimizers(lambda x: [{"params": x[:3]}, {"params": x[3:]}])[0]
    weight = list_parameters(optimizer)[3]
    sources = [weight, weight, weight.detach(), weight[1], weight]
    averages = [*map(torch.zeros_like, sources[:-1]), torch.zeros(weight.shape, device=DEVICE)]
    set_gradients(list_parameters(optimizer), 1)
    optimizer.step(ema=zip(averages[::-1], sources[::-1], strict=True), ema_weight=0.25)
    torch.testing.assert_close(averages, [source / 4 for source in sources])


def test_step_invalidates_saved_parameters_and_rejects_sparse_gradients(create_optimizers):
    for optimizer in create_optimizers():
        parameter = list_parameters(optimizer)[1]
        loss = parameter.square().sum()
        run_step([optimizer], 0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        parameter.grad = parameter.grad.to_sparse()
        with pytest.raises(RuntimeError, match="SparseAdam"):
            optimizer.step()


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_convolution_reads_the_current_weight(backend):
    weight, x = create_parameter((6, 5, 3, 3)), randn(1, 5, 4, 6, dtype=torch.float16)
    optimizer = FusedAdam([weight], 0.1, backend=backend)
    for update in (lambda: run_step([optimizer], 0), lambda: weight.data.mul_(2), lambda: run_step([optimizer], 1)):
        update()
        assert torch.equal(*(fused_conv2d(x, w, resample="down", backend="triton") for w in (weight, weight.clone())))


def test_unsupported_group_leaves_every_parameter_unchanged():
    first, second = create_parameter((3,)), create_parameter((3,))
    set_gradients([first, second], 1)
    with pytest.raises(RuntimeError, match="amsgrad=True"):
        FusedAdam([{"params": [first]}, {"params": [second], "amsgrad": True}], backend="triton").step()
    assert torch.equal(first, create_parameter((3,)))


def launch_adam():
    for betas in ((0.0, 0.99), (0.5, 0.99)):
        parameter = torch.zeros(10, requires_grad=True)
        parameter.grad = torch.zeros(10)
        optimizer = FusedAdam([parameter], betas=betas, backend="triton")
        if betas[0]:
            optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.zeros(())
        optimizer.step()


def test_kernel_compiles_without_spills():
    assert assert_compiles(launch_adam) == {"adam_kernel"}

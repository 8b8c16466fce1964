"""The checks of test_fuse_distributed.py. Two gloo processes run them, each beside the plain code."""

import copy
import datetime
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lazyops
from lazyops import fuse
from tests import stored
from tests.fuse.fused_modules import Attention, Stack, WithWeights

ROWS = 400
CHECKS = {}


def assert_trains_alike(wrap, kind=Attention, **keywords):
    """`wrap` gets a model and what is to fuse it."""
    torch.manual_seed(0)
    model, outcomes = Stack(kind).double(), []
    for fusing in (lambda module: module, fuse):
        torch.manual_seed(1 + dist.get_rank())
        wrapped, losses = wrap(copy.deepcopy(model), fusing), []
        optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.3)
        with stored.watched() as sizes:
            for _ in range(2):
                losses.append(wrapped(torch.randn(ROWS, 4).double(), **keywords).sin().mean())
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
        outcomes.append((losses, [getattr(x, "to_local", x.detach)() for x in wrapped.parameters()]))
    assert_close(*outcomes)
    assert 0 < max(sizes.whole) < ROWS**2


def trains(wrap=None, **keywords):
    if wrap is None:
        return lambda wrap: trains(wrap, **keywords)
    CHECKS[wrap.__name__] = lambda: assert_trains_alike(wrap, **keywords)
    return wrap


def shard(module):
    fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return module


def with_layers(model, change):
    model.layers = nn.ModuleList(map(change, model.layers))
    return model


@trains
def ddp(model, fusing):
    return DistributedDataParallel(fusing(model))


@trains
def ddp_inside(model, fusing):
    return fusing(DistributedDataParallel(model))


@trains
def ddp_inside_with_unused_parameters(model, fusing):
    model.unused = nn.Parameter(torch.ones(2).double())
    return fusing(DistributedDataParallel(model, find_unused_parameters=True))


@trains
def fsdp_after(model, fusing):
    return shard(with_layers(fusing(model), shard))


@trains
def fsdp_before(model, fusing):
    fused = fusing(shard(with_layers(model, shard)))
    fused.set_reshard_after_backward(True)
    return fused


@trains
def fsdp_of_fused_layers(model, fusing):
    return shard(with_layers(model, lambda layer: shard(fusing(layer))))


@trains
def fsdp_of_layers_that_are_then_fused(model, fusing):
    return shard(with_layers(model, lambda layer: fusing(shard(layer))))


@trains(kind=WithWeights)
def fsdp_of_layers_that_return_pairs(model, fusing):
    return fsdp_after(model, fusing)


@trains(run=lambda layer, x: checkpoint(layer, x, use_reentrant=False))
def fsdp_under_checkpoints(model, fusing):
    return fsdp_after(model, fusing)


@trains(run=lambda layer, x: layer(x))
def fsdp_over_checkpoints(model, fusing):
    for layer in model.layers:
        layer.forward = lambda x, forward=layer.forward: checkpoint(forward, x, use_reentrant=False)
    return fsdp_after(model, fusing)


def older_fsdp(model, **keywords):
    policy = ModuleWrapPolicy([Attention])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **keywords)


@trains
def fsdp1(model, fusing):
    return older_fsdp(fusing(model))


@trains(kind=WithWeights)
def fsdp1_inside_with_pairs(model, fusing):
    return fusing(older_fsdp(model, use_orig_params=True))


class ContrastiveLoss(nn.Module):
    """CLIP's, with each way to gather features that open_clip has."""

    def __init__(self, is_local, gathers_gradients):
        super().__init__()
        self.is_local, self.gathers_gradients, self.labels = is_local, gathers_gradients, {}

    def gathered(self, features):
        if self.gathers_gradients:
            return torch.cat(dist.nn.all_gather(features), dim=0)
        parts = [torch.zeros_like(features) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, features)
        if not self.is_local:
            parts[dist.get_rank()] = features
        return torch.cat(parts, dim=0)

    def forward(self, images, texts, scale):
        images, texts = F.normalize(images, dim=-1), F.normalize(texts, dim=-1)
        all_images, all_texts = self.gathered(images), self.gathered(texts)
        if self.is_local:
            by_image, by_text = scale * images @ all_texts.T, scale * texts @ all_images.T
        else:
            by_image = scale * all_images @ all_texts.T
            by_text = by_image.T
        if (count := by_image.shape[0]) not in self.labels:
            self.labels[count] = torch.arange(count) + count * dist.get_rank() * self.is_local
        return (
            F.cross_entropy(by_image, self.labels[count]) + F.cross_entropy(by_text, self.labels[count])
        ) / 2


def assert_contrasts_alike(*settings):
    torch.manual_seed(dist.get_rank())
    plain, fused = ContrastiveLoss(*settings), fuse(ContrastiveLoss(*settings))
    for _ in range(2):
        inputs = [torch.rand(shape).double().requires_grad_() for shape in ((ROWS, 8), (ROWS, 8), ())]
        with stored.watched() as sizes:
            losses = fused(*inputs), plain(*inputs)
            assert_close(*((loss, torch.autograd.grad(loss, inputs)) for loss in losses))
        assert 0 < max(sizes.whole) < ROWS**2


CHECKS |= {
    "clip": lambda: assert_contrasts_alike(False, False),
    "clip_with_gathered_gradients": lambda: assert_contrasts_alike(False, True),
    "local_clip": lambda: assert_contrasts_alike(True, False),
    "local_clip_with_gathered_gradients": lambda: assert_contrasts_alike(True, True),
}


def main(folder, rank, names=CHECKS):
    torch.set_num_threads(1)
    failures = {}
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank)
    for name in names:
        try:
            with lazyops.options(backend="torch"):
                CHECKS[name]()
        except Exception:
            failures[name] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:] or CHECKS)

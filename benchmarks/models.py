"""A training step of two unmodified `transformers` models: fused, beside plain with eager attention and sdpa.

usage: python -m benchmarks.models [--device cuda] [--tokens 8192] [--width 512] [--layers 4] [MODEL...]

The models come from configs, with heads of 64, their real vocabularies, no dropout and no cache. The three
variants of a model have the same random weights, and the fused one is `lazyops.fuse` of the eager one. A step
is the forward pass of one sequence with `labels=`, under bfloat16 autocast, and the backward pass.

The time is the median of 7 steps after 2 that warm up, from an idle device until it is idle again, so it
includes Python. The peak is what one step adds to the weights: activations, the returned logits and
gradients. On a CPU it is the growth of the resident size, which misses memory that the allocator reuses.

Each model and length has a process. Those compile side by side, and then measure one at a time. The first
step is the fused one during that compilation, and is cold only if the kernel cache is empty.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import torch

import lazyops
from lazyops._codegen.runtime import seconds_of
from lazyops._measuring import with_peak_memory

MODELS = {"llama": "Llama", "gpt2": "GPT-2"}
VARIANTS = ("eager", "sdpa", "fused")
HEAD_SIZE = 64
WARM_UPS, RUNS = 2, 7


class Case(NamedTuple):
    model: str
    tokens: int
    width: int
    layers: int
    device: str


class Figures(NamedTuple):
    milliseconds: float
    peak_bytes: int | None
    loss: float


def _model(case: Case, attention: str) -> torch.nn.Module:
    import transformers  # which is slow, and only the workers need

    heads = case.width // HEAD_SIZE
    sizes = {
        "hidden_size": case.width,
        "num_hidden_layers": case.layers,
        "num_attention_heads": heads,
        "max_position_embeddings": case.tokens,
        "use_cache": False,
    }
    if case.model == "llama":
        groups = heads if heads % 2 else heads // 2
        config = transformers.LlamaConfig(
            **sizes, intermediate_size=3 * case.width, num_key_value_heads=groups
        )
    else:
        config = transformers.GPT2Config(**sizes, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    with torch.device(case.device):
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


@functools.cache
def _step(case: Case, variant: str) -> Callable[[], torch.Tensor]:
    model = _model(case, "sdpa" if variant == "sdpa" else "eager")
    model = lazyops.fuse(model) if variant == "fused" else model
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, case.tokens), generator=generator).to(case.device)

    def step() -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step


def _first_seconds(case: Case) -> float:
    return seconds_of(_step(case, "fused"), torch.device(case.device))


def _measured(case: Case, variant: str) -> Figures:
    step, device = _step(case, variant), torch.device(case.device)
    times = [seconds_of(step, device) for _ in range(WARM_UPS + RUNS)][WARM_UPS:]
    loss, peak = with_peak_memory(step, device)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # for the other processes
    return Figures(1000 * statistics.median(times), peak, loss.item())


def _mebibytes(figures: Figures) -> str:
    return "" if figures.peak_bytes is None else f"{max(figures.peak_bytes, 0) / 2**20:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=" or ".join(MODELS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="8192 on a GPU and 1024 on a CPU")
    parser.add_argument("--width", type=int, default=512, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}")
    tokens = options.tokens or (1024 if options.device == "cpu" else 8192)
    wholes = [
        Case(x, tokens, options.width, options.layers, options.device) for x in options.models or MODELS
    ]
    halves = {case: case._replace(tokens=tokens // 2) for case in wholes}

    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {
            x: stack.enter_context(ProcessPoolExecutor(1, context)) for x in (*wholes, *halves.values())
        }
        started = {case: worker.submit(_first_seconds, case) for case, worker in workers.items()}
        first = {case: future.result() for case, future in started.items()}
        found = {
            (case, variant): worker.submit(_measured, case, variant).result()
            for case, worker in workers.items()
            for variant in VARIANTS
        }

    hardware = "a CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{options.layers} layers of width {options.width}, {tokens:,} tokens, on {hardware}\n")
    print(
        f"| Model | Variant | Step (ms) | Peak (MiB) | Peak at {tokens // 2:,} tokens | Loss minus eager's |"
    )
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for case in wholes:
        for variant in VARIANTS:
            whole, half = found[case, variant], found[halves[case], variant]
            cells = MODELS[case.model], variant, f"{whole.milliseconds:.1f}", *map(_mebibytes, (whole, half))
            print(f"| {' | '.join(cells)} | {whole.loss - found[case, 'eager'].loss:.1e} |")
    print(f"\nFirst fused step: {', '.join(f'{MODELS[x.model]} {first[x]:.1f} s' for x in wholes)}")


if __name__ == "__main__":
    main()

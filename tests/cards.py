"""Runs the kernels of another generation of GPU on the one at hand, or in the interpreter."""

from dataclasses import replace

import torch

from lazyops._codegen.runtime import backends
from lazyops._codegen.runtime.cuda import triton_toolchain
from lazyops._codegen.schedule import architectures
from lazyops._linalg.exponential_derivatives import obstacle_to_kernel
from tests import thresholds

_ASSEMBLER = """\
#!/bin/sh
for each; do
  shift
  case $each in --gpu-name=sm_{pretended}) each=--gpu-name=sm_{real} ;; esac
  set -- "$@" "$each"
done
exec "{path}" "$@"
"""


def pretend(monkeypatch, capability, folder):
    """Kernels are scheduled for that card. If it is older than the real one they are lowered for it too, and
    only the assembler is told the truth. Plans that were made before must be cleared."""
    thresholds.force(backends.OtherCard, architecture=architectures.of(capability))
    obstacle_to_kernel.cache_clear()
    if not torch.cuda.is_available():
        return
    real, card = triton_toolchain.capability_of(torch.device("cuda")), architectures.of(capability)
    if capability < min(real, 90):
        (path,) = triton_toolchain._assemblers(capability)
        (script := folder / "ptxas").write_text(_ASSEMBLER.format(pretended=capability, real=real, path=path))
        script.chmod(0o700)
        monkeypatch.setenv("TRITON_PTXAS_PATH", str(script))
    else:
        own = architectures.of(real)
        card = replace(card, capability=real, shared_bytes=min(card.shared_bytes, own.shared_bytes))
    thresholds.force(backends.OtherCard, architecture=card)

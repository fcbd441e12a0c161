"""PyTorch's attention, on keys that lie in order, by each of its back ends."""

import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu.trial import NoGpuError, NotRunError, Run, Trial


def attend(
    simulated_card: str,
    back_end: str,
    streams: int,
    length: int,
    is_prefill: bool,
    heads: int,
    kv_heads: int,
    head_dim: int,
) -> Trial:
    if not simulated_card and not torch.cuda.is_available():
        raise NoGpuError(f"torch {torch.__version__} finds no GPU")
    device, group = "cpu" if simulated_card else "cuda", heads // kv_heads

    def normal(num_heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(streams, num_heads, tokens, head_dim, dtype=torch.bfloat16, device=device)

    # A decode's heads go as the tokens of their key/value head, so that every back end reads a key once.
    q = normal(heads, length) if is_prefill else normal(kv_heads, group)
    k, v = normal(kv_heads, length), normal(kv_heads, length)
    num_bytes = k.nbytes + v.nbytes

    def start() -> None:
        with sdpa_kernel(getattr(SDPBackend, back_end.upper())), warnings.catch_warnings(action="ignore"):
            scaled_dot_product_attention(q, k, v, is_causal=is_prefill, enable_gqa=q.shape[1] != k.shape[1])

    def refusal() -> str | None:
        try:
            start()
        except RuntimeError as error:  # Running out of memory is one too.
            if isinstance(error, torch.AcceleratorError):
                raise
            return str(error).partition(".")[0]
        return None

    if refusal() and is_prefill:  # Not every back end takes grouped heads.
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    if reason := refusal():
        raise NotRunError(reason)
    run = Run(start, (lambda: None) if simulated_card else torch.cuda.synchronize, lambda: None)
    pairs = streams * (length * (length + 1) // 2 if is_prefill else length)
    name = "" if simulated_card else torch.cuda.get_device_name()
    return Trial(name, lambda _: run, num_bytes, 4 * heads * head_dim * pairs)

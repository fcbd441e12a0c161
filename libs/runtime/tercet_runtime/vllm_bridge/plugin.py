"""Tercet's platform plug-in for vLLM, which is inactive unless Tercet is the one loading a model."""

import logging
import os
import warnings

_active = False


def platform_class() -> str | None:
    """The entry point that every vLLM in this environment calls when it chooses its platform."""
    return "tercet_runtime.vllm_bridge.vllm_platform.TercetPlatform" if _active else None


def activate() -> None:
    """Make this process's vLLM use Tercet's platform. Call it before importing vLLM."""
    global _active
    _active = True
    os.environ.update(
        VLLM_PLUGINS="tercet",
        VLLM_CONFIGURE_LOGGING="0",
        # Or vLLM would report usage, and find its own address by routing to a public one.
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        RAY_USAGE_STATS_ENABLED="0",
        VLLM_HOST_IP="127.0.0.1",
        # Even a group of one rank listens for peers.
        GLOO_SOCKET_IFNAME="lo",
    )
    # Settings meant for a plain vLLM, which would bypass this plugin or the model's context limit.
    for name in ("TARGET_DEVICE", "USE_HW_AGNOSTIC", "ALLOW_LONG_MAX_MODEL_LEN", "USE_MODELSCOPE"):
        os.environ.pop(f"VLLM_{name}", None)
    # Their warnings are about CUDA, and about an engine that is never started.
    for name in ("vllm", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # vLLM causes these when it reads a head in the `speculators` layout, or imports a multimodal class.
    warnings.filterwarnings("ignore", r"`(rope_scaling|\w+Kwargs)` is deprecated", FutureWarning)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    import torch

    # vLLM asks as it is imported. With a GPU it would load Triton, and take paths that no other host does.
    torch.cuda.is_available = lambda: False

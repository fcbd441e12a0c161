"""The bridge's hold on vLLM: what each patch relies on is still there, and all else is a registered layer."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from tercet_runtime.checkpoint import read_checkpoint
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge import plugin
from tests.support.checkpoints import tiny_config
from tests.support.families import FAMILIES

BRIDGE = Path(plugin.__file__).parent
# torch's own tables, through which a trace swaps its arrays into a module.
TORCH_INTERNALS = {"_parameters", "_buffers"}
NAMEDTUPLE_METHODS = {"_replace", "_asdict"}
FUNCTION_INTERNALS = {"__code__", "__globals__", "__func__", "__closure__"}


@pytest.fixture(scope="module")
def patches():
    plugin.activate()
    from tercet_runtime.vllm_bridge import patches

    return patches.PATCHES


def what_moved(requirement):
    """Says how the installed library differs from one entry of `PATCHES`, or returns None."""
    name, _, parameters = requirement.removesuffix(")").partition("(")
    try:
        found = pkgutil.resolve_name(name)
    except ImportError as error:
        return f"{name} cannot be imported: {error}"
    except AttributeError as error:
        if inspect.isclass(error.obj):
            assignment = rf"^\s+(self\.{error.name}\b.*=|{error.name}:)"
            if re.search(assignment, inspect.getsource(error.obj), re.MULTILINE):
                return None
        return f"{name} is gone"
    if parameters and not f"{', '.join(inspect.signature(found).parameters)},".startswith(f"{parameters},"):
        return f"{name} now takes {inspect.signature(found)}, not ({parameters}, ...)"
    return None


def test_what_each_patch_relies_on_is_still_there(patches):
    moved = [
        f"`{patch}`: {problem}"
        for patch, requirements in patches.items()
        for problem in filter(None, map(what_moved, requirements))
    ]
    assert not moved, "Bring these patches in vllm_bridge/patches/ up to date:\n" + "\n".join(moved)


@pytest.mark.parametrize(
    ("requirement", "problem"),
    [
        ("vllm.no_such_module.at_all:name", "cannot be imported"),
        ("vllm.distributed.parallel_state:_NO_SUCH_GROUP", "is gone"),
        ("vllm.model_executor.layers.attention:MLAAttention.no_such_attribute", "is gone"),
        ("vllm.model_executor.layers.attention:MLAAttention.forward(self, no_such_input)", "now takes"),
    ],
)
def test_a_move_would_be_noticed(requirement, problem, patches):
    assert problem in what_moved(requirement)


def test_every_function_of_the_package_is_a_declared_patch_with_a_name_of_its_own(patches):
    trees = [ast.parse(path.read_text()) for path in (BRIDGE / "patches").rglob("*.py")]
    functions = [node.name for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)]
    declared = [patch for patch, requirements in patches.items() if requirements]
    assert sorted(functions) == sorted([*declared, "patch"])
    assert set(declared) <= vars(pkgutil.resolve_name("tercet_runtime.vllm_bridge.patches")).keys()


def test_no_other_file_replaces_a_method_or_reaches_into_another_object():
    found = []
    for path in sorted([*BRIDGE.glob("*.py"), *BRIDGE.glob("patches/*.py")]):
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.Attribute):
                continue
            is_foreign = path.parent.name != "patches" and ast.unparse(node.value) != "self"
            is_private = (
                re.match("_[^_]", node.attr) and node.attr not in TORCH_INTERNALS | NAMEDTUPLE_METHODS
            )
            is_replaced = isinstance(node.ctx, ast.Store) and re.search("forward|load|quant_", node.attr)
            if node.attr in FUNCTION_INTERNALS or (is_foreign and (is_private or is_replaced)):
                found.append(f"{path.name}:{node.lineno} {ast.unparse(node)}")
    assert not found


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", "Linear RowParallelLinear Embedding LMHead SiluAndMul RMSNorm ShardedNorm"),
        ("gemma2", "GemmaRMSNorm"),
        ("gpt_oss", "RotaryEmbedding RoutedExperts MoERunner"),  # Its first two are subclasses of vLLM's.
    ],
)
def test_vllm_builds_a_model_from_the_registered_layers(family, expected, patches, tmp_path):
    from tercet_runtime.vllm_bridge.model_builder import build_model

    tiny_config(family, **FAMILIES[family]).save_pretrained(tmp_path)
    built = build_model(read_checkpoint(tmp_path, with_weights=False), select_platform(), None, None, (), 1)
    classes = {kind.__name__ for layer in built.module.modules() for kind in type(layer).__mro__}
    assert {f"Tercet{name}" for name in expected.split()} <= classes

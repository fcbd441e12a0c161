"""No supported path imports a package that the install leaves out. conftest.py hides those from all tests."""

import importlib
import pkgutil
import re
import tomllib

import pytest

from deploy.images import read_images
from tercet_runtime import mtp
from tests.support.unused_packages import LIST, unused_packages

ROOT = LIST.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_list_holds_only_dependencies_of_others_and_every_install_uses_it():
    locked = set(re.findall(r"^([\w-]+)==", (ROOT / "requirements.lock").read_text(), re.MULTILINE))
    lists = [PROJECT["project"]["dependencies"], *PROJECT["project"]["optional-dependencies"].values()]
    own = {re.match(r"[\w-]+", requirement)[0] for each in lists for requirement in each}
    assert unused_packages().keys() <= locked - own
    assert all(unused_packages().values())
    assert f"--excludes {LIST.name}" in (ROOT / "scripts/install.sh").read_text()
    assert read_images(ROOT / "Dockerfile")["worker"].environment["UV_EXCLUDE"] == LIST.name
    assert f"!{LIST.name}" in (ROOT / ".dockerignore").read_text().split()


@pytest.mark.slow
def test_every_module_and_every_supported_architecture_imports_without_them():
    from tercet_runtime.vllm_bridge import plugin

    plugin.activate()
    for name in unused_packages().values():
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(name[0])
    for path in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        package = importlib.import_module(path.rpartition("/")[2])
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.endswith("__main__") and not module.name.rpartition(".")[2].startswith("lib"):
                importlib.import_module(module.name)

    from tercet_runtime.vllm_bridge.model_builder import _import_model_class

    table = (ROOT / "docs/models.md").read_text()
    supported = re.findall(r"^\| (\w+)[^|]*\| (?:matches|differs)", table, re.MULTILINE)
    assert len(supported) > 50
    heads = {layout.architecture for layout in mtp._LAYOUTS.values()}
    encoders = [f"{family}Model" for family in ("Bert", "Roberta", "XLMRoberta", "ModernBert")]
    for architecture in (*supported, *heads, *encoders):
        _import_model_class(architecture)

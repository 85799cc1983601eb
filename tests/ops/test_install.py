"""Every way to install Baton leads to the versions that CI tests."""

import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins(path=ROOT / "constraints.txt"):
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    return {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}


def test_each_dependency_is_pinned_in_one_place_and_within_its_range():
    pinned = pins()
    assert not [version for version in pinned.values() if "+" in version], "a local build is not on every index"
    for texts in PROJECT["dependencies"], *PROJECT["optional-dependencies"].values():
        for requirement in map(Requirement, texts):
            name = canonicalize_name(requirement.name)
            if str(requirement.specifier).startswith("=="):
                assert name == "torch" or name not in pinned
            elif name != PROJECT["name"]:
                assert name in pinned, f"constraints.txt lacks {name}"
                assert pinned[name] in requirement.specifier


@pytest.mark.parametrize("extra", ["", "[gpu]"])
def test_make_installs_the_pins_and_leaves_torch_to_the_gpu_extra(tmp_path, extra):
    for name in "Makefile", "pyproject.toml", "constraints.txt":
        shutil.copy(ROOT / name, tmp_path)
    pip = tmp_path / ".venv/bin/pip"
    pip.parent.mkdir(parents=True)
    pip.write_text('#!/bin/sh\necho "$@" > asked\n')
    pip.chmod(0o755)
    subprocess.run(["make", ".venv/installed", f"GPU={extra}"], cwd=tmp_path, check=True)
    *_, constraints, _, package = (tmp_path / "asked").read_text().split()
    wanted = pins()
    if extra:
        del wanted["torch"]
    assert (package, pins(tmp_path / constraints)) == (f".{extra}", wanted)


def test_the_images_have_the_torch_that_make_installs():
    def torch_in(file):
        return re.search(r"torch==([\d.]+)", (ROOT / file).read_text())[1]

    (on_gpus,) = [each for each in map(Requirement, PROJECT["optional-dependencies"]["gpu"]) if each.name == "torch"]
    assert torch_in("deploy/Dockerfile") in on_gpus.specifier
    assert torch_in("deploy/compose.cpu.yml") == pins()["torch"]

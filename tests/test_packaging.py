"""The short import names, and installation: with few dependencies, and next to packages of the same names."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from PIL import Image

from tests.engine.data.test_heic import save_heic

ROOT = Path(__file__).parents[1]

IMPORT_PROJECT = """
import torch
from allaprima.kernels import adain
from allaprima.models.stargan import StarGAN
assert adain(torch.randn(1, 2, 4, 4), torch.zeros(1, 2), torch.ones(1, 2)).mean().round() == 1
"""
IMPORT_OTHER_PACKAGES = """
import kernels, models
assert models.USER_DEFINED and kernels.get_kernel and not hasattr(kernels, "adain")
"""
COMPARE_MODULES = """
import importlib, sys
for name in ("engine", "engine.errors", "kernels.norm.ops", "kernels.self_check", "kernels.nn", "kernels"):
    first, second = (importlib.import_module(prefix + name) for prefix in sys.argv[1:])
    assert first is second and first.__name__ == first.__spec__.name == "allaprima." + name, name
assert callable(first.self_check)
assert importlib.util.find_spec("engine.missing") is None
print(first.__file__)
"""
USE_KERNELS = """
import importlib.util, pkgutil, torch
from allaprima import kernels
assert not any(importlib.util.find_spec(name) for name in ("PIL", "pydantic", "torchvision"))
for module in pkgutil.walk_packages(kernels.__path__, "allaprima.kernels."):
    importlib.import_module(module.name)
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.InstanceNorm2d(4))
assert kernels.nn.swap(model).swapped
model(torch.randn(1, 3, 8, 8)).square().sum().backward()
kernels.FusedAdam(model.parameters()).step()
"""


def run_python(executable, directory, *arguments):
    process = subprocess.run([executable, *arguments], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()


class Environment:
    """A virtual environment that shares this one's dependencies, and a working directory outside the checkout."""

    def __init__(self, root):
        venv.create(root / "env", symlinks=True)
        self.executable, self.working_directory = root / "env/bin/python", root / "work"
        self.working_directory.mkdir()
        (self.site_packages,) = (root / "env/lib").glob("python*/site-packages")
        # The .pth files in the shared directory are not processed, so the checkout's own installation is invisible.
        (self.site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        excluded = shutil.ignore_patterns(".*", "build", "runs", "tests", "*.egg-info")
        self.source = shutil.copytree(ROOT, root / "source", symlinks=True, ignore=excluded)

    def run_python(self, *arguments):
        return run_python(self.executable, self.working_directory, *arguments)

    def install(self, *arguments):
        self.run_python("-m", "pip", "install", "--no-deps", "--ignore-installed", *arguments)

    def restrict_dependencies(self, requirements):
        """Hide the shared distributions, except `requirements` and their dependencies."""
        (self.site_packages / "dependencies.pth").unlink()
        pending, visited = [Requirement(text) for text in requirements], set()
        while pending:
            requirement = pending.pop()
            if requirement in visited:
                continue
            visited.add(requirement)
            installed, extras = distribution(requirement.name), ("", *requirement.extras)
            for dependency in map(Requirement, installed.requires or ()):
                if not dependency.marker or any(dependency.marker.evaluate({"extra": extra}) for extra in extras):
                    pending.append(dependency)
            for name in {file.parts[0] for file in installed.files}:
                if not (link := self.site_packages / name).exists():
                    link.symlink_to(installed.locate_file(name))


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return Environment(tmp_path)


@pytest.mark.parametrize("prefixes", [("", "allaprima."), ("allaprima.", "")], ids=["short first", "full first"])
def test_short_names_are_the_same_modules_in_a_checkout(prefixes):
    assert Path(run_python(sys.executable, ROOT, "-c", COMPARE_MODULES, *prefixes)).is_relative_to(ROOT)


def test_editable_install_resolves_short_names_outside_the_checkout(environment):
    environment.install("--editable", environment.source)
    assert Path(environment.run_python("-c", COMPARE_MODULES, "", "allaprima.")).is_relative_to(environment.source)
    assert "--steps" in environment.run_python("-m", "engine.train", "--help")


def test_kernels_run_with_only_the_documented_dependencies(environment):
    environment.install(environment.source)
    (names,) = re.findall(r"^pip install (torch.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    environment.restrict_dependencies(names.split())
    environment.run_python("-c", USE_KERNELS)


def test_plain_install_runs_the_demo_and_names_missing_extras(environment):
    environment.install(environment.source)
    environment.restrict_dependencies(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert (environment.site_packages / "allaprima/engine/data/photos/CREDITS.md").exists()
    assert not any((environment.site_packages / name).exists() for name in ("skimage", "pillow_heif"))
    directory = environment.working_directory
    environment.run_python("-m", "allaprima", "train", "--steps=1", "--batch=1", "--out=run")
    save_heic(Image.new("RGB", (32, 32)), directory / "photo.heic")
    for extra, command in {
        "heic": "translate run --source photo.heic --domain coffee --out results",
        "onnx": "export run --out model.onnx",
    }.items():
        arguments = [environment.executable, "-m", "allaprima", *command.split()]
        process = subprocess.run(arguments, cwd=directory, capture_output=True, text=True)
        assert process.returncode == 1 and "Traceback" not in process.stderr, process.stderr
        assert f"pip install '.[{extra}]'" in process.stderr


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_install_coexists_with_packages_of_the_same_names(environment, source):
    site_packages, directory = environment.site_packages, environment.working_directory
    target = f"git+{ROOT.as_uri()}" if source == "git" else environment.source

    def read_other_package():
        return {path: path.read_bytes() for path in (site_packages / "kernels").rglob("*.py")}

    environment.install(target)
    installed = {path.name.partition("-")[0] for path in site_packages.iterdir()}
    assert installed == {"allaprima", "allaprima.pth", "allaprima.start", "dependencies.pth"}
    assert Path(environment.run_python("-c", COMPARE_MODULES, "", "allaprima.")).is_relative_to(site_packages)
    assert "--steps" in environment.run_python("-m", "engine.train", "--help")

    environment.run_python("-m", "pip", "install", "kernels")
    expected_files = read_other_package()
    if source == "git":
        environment.install(target)
    (directory / "models.py").write_text("USER_DEFINED = True")
    environment.run_python("-c", IMPORT_PROJECT + IMPORT_OTHER_PACKAGES)
    environment.run_python("-c", IMPORT_OTHER_PACKAGES + IMPORT_PROJECT)
    for domain in ("red", "blue"):
        (directory / "data" / domain).mkdir(parents=True)
        for index in range(4):
            Image.new("RGB", (32 + index, 32), domain).save(directory / "data" / domain / f"{index}.png")
    flags = "--data=data", "--size=32", "--width=1/16", "--batch=1", "--steps=1", "--out=run"
    environment.run_python(environment.executable.with_name("allaprima"), "train", *flags)
    assert (directory / "run/report.html").exists()
    assert expected_files and read_other_package() == expected_files

"""The `allaprima` command."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from allaprima.__main__ import COMMANDS, main
from allaprima.engine.errors import EXTRA_MODULES, UsageError, require_extra

ROOT = Path(__file__).parents[1]
PRINT_EVERY_HELP = """
import contextlib, sys
from allaprima.__main__ import COMMANDS, main
for arguments in [[], *([name, "--help"] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not {"torch", "numpy"} & set(sys.modules)
"""


def test_every_engine_command_is_a_subcommand():
    paths = [*ROOT.glob("engine/*.py"), *ROOT.glob("engine/*/__main__.py")]
    modules = {
        ".".join(["allaprima", *path.relative_to(ROOT).with_suffix("").parts])
        for path in paths
        if '__name__ == "__main__"' in path.read_text()
    }
    assert modules == {command.module for command in COMMANDS.values()}


def test_help_of_every_command_does_not_import_torch():
    result = subprocess.run([sys.executable, "-c", PRINT_EVERY_HELP], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for name, command in COMMANDS.items():
        assert command.summary in result.stdout and f"usage: allaprima {name} " in result.stdout


def test_unknown_command_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["trian", "--steps", "1"])
    message = capsys.readouterr().err
    assert "invalid choice: 'trian'" in message and "translate" in message


def test_usage_error_of_a_subcommand_is_one_message():
    with pytest.raises(SystemExit, match="error: unknown setting '--step'; the nearest is '--steps'"):
        main(["train", "--step", "3"])


@pytest.mark.parametrize(
    ("extra", "module"), [(extra, name) for extra, names in EXTRA_MODULES.items() for name in names]
)
def test_missing_module_names_its_extra(extra, module, monkeypatch):
    assert extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(
        UsageError, match=rf"^the feature needs the `{extra}` extra .*{module}.* install '\.\[{extra}\]'"
    ):
        require_extra(extra, "the feature")


def test_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.removeprefix("allaprima ")[0].isdigit()

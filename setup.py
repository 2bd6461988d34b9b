"""Installs the three source directories under `allaprima/`, where their names collide with no other project's."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

SOURCE_DIRECTORIES = ("kernels", "models", "engine")
# Python 3.15 runs the .start file and ignores the deprecated import line in the .pth file of the same name (PEP 829).
STARTUP_FILES = {
    "allaprima.start": "allaprima._short_names:install\n",
    "allaprima.pth": "import allaprima._short_names; allaprima._short_names.install()\n",
}


class BuildWithShortNames(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel omits `build_lib` and is packed from `install_lib`.
        directory = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for name, content in STARTUP_FILES.items():
            Path(directory, name).write_text(content)


packages = find_packages(include=[f"{directory}*" for directory in SOURCE_DIRECTORIES])
setup(
    packages=["allaprima", *(f"allaprima.{package}" for package in packages)],
    package_dir={"allaprima": "allaprima", **{f"allaprima.{directory}": directory for directory in SOURCE_DIRECTORIES}},
    package_data={"": ["py.typed", "*.html", "*.jinja", "*.css", "*.js"], "allaprima.engine.data": ["photos/*"]},
    cmdclass={"build_py": BuildWithShortNames},
)

"""Writing of a prepared dataset, which is all-or-nothing and never modifies existing data."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from allaprima.engine.data.files import raise_if_errors
from allaprima.engine.errors import UsageError
from allaprima.engine.runtime.workers import open_thread_pool


def check_outside_sources(output: Path, sources: Sequence[Path]) -> None:
    for source in sources:
        if output.resolve().is_relative_to(source.resolve()):
            raise UsageError(f"--out {output} is inside {source}; choose a directory outside the source data")


def write_dataset(
    output: Path, sources: Sequence[Path], keys: Sequence[str], convert_item: Callable[[str], Mapping[str, Image.Image]]
) -> int:
    """Save the images that `convert_item` returns for each key as ``output/<name>.png``, and return their count."""
    directory = output.resolve()
    check_outside_sources(output, sources)
    if directory.exists() and (not directory.is_dir() or any(directory.glob("[!.]*"))):
        raise UsageError(f"--out {output} already exists and is not an empty directory")
    directory.mkdir(parents=True, exist_ok=True)

    # The staging directory is hidden, so that scans ignore it if this process is killed.
    with tempfile.TemporaryDirectory(prefix=".preparing-", dir=directory) as staging, open_thread_pool() as pool:

        def write_item(key: str) -> int | str:
            """Return the number of images written, or an error message."""
            try:
                images = convert_item(key)
            except UsageError as error:
                return str(error)
            for name, image in images.items():
                path = Path(staging, f"{name}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    with path.open("xb") as file:
                        image.save(file, "PNG", compress_level=3)
                except FileExistsError:
                    return f"two files have the same output name, {name}.png"
            return len(images)

        results = list(tqdm(pool.map(write_item, keys), total=len(keys), unit=" images", leave=False, disable=None))
        raise_if_errors("invalid files; nothing was written", [error for error in results if isinstance(error, str)])
        for child in list(Path(staging).iterdir()):
            child.rename(directory / child.name)
    return sum(map(int, results))

"""Metric results with their protocols, and the files that store them: `evaluation.json` and CSV tables."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from allaprima.engine.errors import UsageError
from allaprima.engine.settings.stored import FORMAT, check_format
from allaprima.engine.storage.files import write_atomic

RESULTS_FILE = "evaluation.json"
FORMULA_PREFIXES = tuple("=+-@\t\r")
# The estimator of each metric that has had another one. Results and best models are stored with it.
ESTIMATORS = dict.fromkeys(("kid", "kid_dinov2"), "independent pairs only")


@dataclass(frozen=True, kw_only=True)
class MetricResult:
    """One value and its protocol. The field names are the stored keys; missing keys load as the defaults."""

    metric: str
    value: float
    low: float | None = None  # this and `high`: the 95% bootstrap interval over sources
    high: float | None = None
    lower_is_better: bool
    styles: str  # source of the style codes: "reference", "sampled", "exemplar", …
    source_domain: str = ""  # both domains are empty for a mean over pairs and for models without domains
    target_domain: str = ""
    generated: int  # number of generated images
    real: int = 0  # number of real images that they were compared with
    network: str
    resizing: str
    step: int = 0
    seed: int = 0
    data: str = ""  # absolute path of the data set
    data_fingerprint: str = ""  # hash of the names and contents of all input files
    split: str = ""  # of the sources and references: "val", or "train" for a data set without splits
    protocol: str = ""
    precision: str = ""  # of the translation model
    model: str = ""  # file name, or the absolute path of a directory of generated images

    @property
    def scope(self) -> str:
        return f"{self.styles}, {self.source_domain} → {self.target_domain}" if self.source_domain else self.styles

    @property
    def sample_counts(self) -> str:
        return f"{self.generated:,} generated" + (f", {self.real:,} real" if self.real else "")

    @property
    def interval(self) -> str:
        return "" if self.low is None else f"{self.low:.3g} to {self.high:.3g}"

    @property
    def is_outdated(self) -> bool:
        """Whether a former estimator computed the value, which is then not comparable with current ones."""
        return ESTIMATORS.get(self.metric, "") not in self.protocol

    def __str__(self) -> str:
        keys = ("network", "resizing", "protocol", "precision")
        details = "; ".join(f"{key}: {getattr(self, key)}" for key in keys if getattr(self, key))
        value = f"{self.value:.5g}" + (f", 95% interval {self.interval}" if self.interval else "")
        return f"{self.metric} = {value}  ({self.scope})  [images: {self.sample_counts}; {details}]"


def _convert_numbers(result: MetricResult) -> MetricResult:
    low, high = (None, None) if result.low is None else (float(x) for x in (result.low, result.high))  # type: ignore[arg-type]
    return replace(result, value=float(result.value), low=low, high=high)


def _read_document(path: Path) -> tuple[dict[str, Any], list[MetricResult]]:
    """Return the JSON document at `path` and the results in it. Unknown keys are allowed."""
    try:
        document: Any = json.loads(path.read_bytes()) if path.exists() else {"format": FORMAT, "figures": []}
        check_format(path, document)
        names = {field.name for field in fields(MetricResult)}
        results = [MetricResult(**{key: row[key] for key in names & row.keys()}) for row in document["figures"]]
        return document, list(map(_convert_numbers, results))
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is corrupt or was not written by allaprima ({error!r}); move or repair it") from None


def load_results(run_directory: Path) -> list[MetricResult]:
    """Return the stored results, oldest first."""
    return _read_document(run_directory / RESULTS_FILE)[1]


def save_results(run_directory: Path, results: Sequence[MetricResult]) -> None:
    """Append the results that are not stored yet. No stored result is changed or removed."""
    with FileLock(run_directory / ".evaluation.lock"):  # concurrent evaluations must not drop each other's results
        document, stored_results = _read_document(run_directory / RESULTS_FILE)
        stored_keys = set(map(repr, stored_results))  # unlike ==, repr matches NaN values
        document["figures"] += [asdict(result) for result in results if repr(result) not in stored_keys]
        write_atomic(run_directory / RESULTS_FILE, json.dumps(document, indent=1).encode())


def write_csv(path: Path, results: Sequence[MetricResult]) -> None:
    """Write a row for each result. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(field.name for field in fields(MetricResult))
    for row in map(astuple, results):
        writer.writerow(f"'{x}" if isinstance(x, str) and x.startswith(FORMULA_PREFIXES) else x for x in row)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, buffer.getvalue().encode(errors="surrogateescape"))

"""The tables of the two papers: their columns, their published values, and the flags that train each row."""

from typing import NamedTuple


class Column(NamedTuple):
    dataset: str  # also the name of the preset
    metric: str  # as `evaluate` accepts it, or "parameters" for the fusion module's size in millions
    title: str
    digits: int
    styles: str = ""  # selects among the results of a model with domains


class Row(NamedTuple):
    title: str
    variant: str | None  # a key of `VARIANTS`, or None for a system that this project does not implement
    values: tuple[float, ...]


class Table(NamedTuple):
    title: str
    columns: list[Column]
    rows: list[Row]


VARIANTS = {
    "munit": ["--model", "munit"],
    "stargan2": ["--model", "stargan2"],
    "bottleneck": ["--model", "bottleneck"],
    "cfft": ["--model", "cfft", "--fusion", "cfft"],
    "cfft-32": ["--model", "cfft", "--fusion", "cfft", "--features", "32"],
    "no-hiformer": ["--model", "cfft", "--fusion", "no-hiformer"],
    "adain": ["--model", "cfft", "--fusion", "adain"],
    "correlation": ["--model", "cfft", "--fusion", "correlation"],
}
EXEMPLAR_DATASETS = {"deepfashion": "DeepFashion", "celeba-hq": "CelebA-HQ", "metfaces": "MetFaces", "ade20k": "ADE20K"}


def _list_domain_columns(dataset: str) -> list[Column]:
    return [
        Column(dataset, metric, f"{styles.capitalize()} {title}", 3, styles)
        for styles in ("reference", "sampled")
        for metric, title in (("lpips", "LPIPS ↑"), ("fid", "FID ↓"))
    ]


def _list_exemplar_rows(*values: tuple[float, ...]) -> list[Row]:
    systems = {"CoCosNet v1": None, "UNITE": None, "CoCosNet v2": None, "CFFT-GAN": "cfft"}
    return [Row(title, variant, row) for (title, variant), row in zip(systems.items(), values, strict=True)]


TABLES = {
    "bottleneck-1": Table(
        "Content bottleneck, Table 1: AFHQ",
        _list_domain_columns("afhq"),
        [
            Row("MUNIT", "munit", (0.302, 139.732, 0.426, 32.208)),
            Row("StarGAN v2", "stargan2", (0.328, 27.842, 0.357, 28.751)),
            Row("Bottleneck", "bottleneck", (0.394, 23.927, 0.427, 18.767)),
        ],
    ),
    "bottleneck-2": Table(
        "Content bottleneck, Table 2: CUB-47",
        _list_domain_columns("cub47"),
        [
            Row("StarGAN v2", "stargan2", (0.231, 76.391, 0.182, 80.196)),
            Row("Bottleneck", "bottleneck", (0.315, 71.738, 0.239, 93.688)),
        ],
    ),
    "cfft-1": Table(
        "CFFT-GAN, Table 1: image quality",
        [
            Column(dataset, metric, f"{title} {metric.upper()} ↓", digits)
            for dataset, title in EXEMPLAR_DATASETS.items()
            for metric, digits in (("fid", 1), ("swd", 1), ("lpips", 4))
            if metric != "lpips" or dataset == "deepfashion"
        ],
        _list_exemplar_rows(
            (14.4, 29.0, 0.2386, 19.4, 22.3, 25.6, 24.3, 26.4, 10.5),
            (13.1, 26.6, 0.2371, 18.3, 21.6, 24.1, 23.5, 25.1, 10.1),
            (12.2, 24.6, 0.2245, 16.2, 19.7, 23.3, 22.4, 25.2, 9.9),
            (8.8, 19.0, 0.2070, 12.4, 18.1, 22.6, 21.3, 25.4, 10.1),
        ),
    ),
    "cfft-2": Table(
        "CFFT-GAN, Table 2: semantic consistency (the paper's exact definition is unknown)",
        [Column(dataset, "semantic", f"{title} ↑", 3) for dataset, title in EXEMPLAR_DATASETS.items()],
        _list_exemplar_rows(
            (0.924, 0.945, 0.941, 0.862),
            (0.944, 0.948, 0.956, 0.839),
            (0.959, 0.955, 0.963, 0.877),
            (0.975, 0.961, 0.968, 0.878),
        ),
    ),
    "cfft-3": Table(
        "CFFT-GAN, Table 3: style similarity (the paper's exact definition is unknown)",
        [Column(dataset, "style", f"{title} ↑", 3) for dataset, title in EXEMPLAR_DATASETS.items()],
        _list_exemplar_rows(
            (0.959, 0.947, 0.944, 0.952),
            (0.966, 0.953, 0.965, 0.955),
            (0.974, 0.966, 0.964, 0.959),
            (0.982, 0.974, 0.971, 0.954),
        ),
    ),
    "cfft-4": Table(
        "CFFT-GAN, Table 4: fusion modules on DeepFashion",
        [
            Column("deepfashion", "fid", "FID ↓", 1),
            Column("deepfashion", "swd", "SWD ↓", 1),
            Column("deepfashion", "parameters", "Parameters (millions)", 2),
        ],
        [
            Row("Correlation matrix", "correlation", (14.3, 28.8, 4.8)),
            Row("AdaIN", "adain", (16.3, 30.2, 0.02)),
            Row("CFFT without Hiformer", "no-hiformer", (11.3, 25.0, 1.37)),
            Row("CFFT 32×32", "cfft-32", (9.5, 23.7, 2.22)),
            Row("CFFT", "cfft", (8.8, 19.0, 2.62)),
        ],
    ),
}

"""The pairs file, in which each row lists two or more photos of one subject."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from allaprima.engine.data.files import StemIndex, StrPath, get_stem, normalize_name, raise_if_errors
from allaprima.engine.errors import UsageError

MAX_PHOTOS_PER_ROW = 256
_COLUMN_NAME = re.compile(
    r"(?i).*(photo|image|img|picture|file|path|name|source|target|reference|exemplar|partner|pair|view).*"
    r"|from|to|left|right|first|second|third|front|side|back|src|dst|ref|id|[a-z]"
)
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # not a spreadsheet's #N/A or #REF!


def read_pairs(path: StrPath, names: Sequence[str]) -> dict[str, list[str]]:
    """Map photos among `names` to their paired photos. Every row except headers and comments must match."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    index, id_patterns = StemIndex(names), {_get_id_pattern(get_stem(name)) for name in names}

    def find_photos(cell: str) -> list[str]:
        query = normalize_name(cell.replace("\\", "/"))
        # One path must end with the other: b/1.jpg does not match a/1.jpg.
        key, candidates = f"/{get_stem(query)}", index.find_matches(query)[:64]  # any more would also be ambiguous
        found = [name for name in candidates if (stem := f"/{get_stem(name)}").endswith(key) or key.endswith(stem)]
        return [name for name in found if f"/{query}".endswith(f"/{normalize_name(name)}")] or found

    def resembles_id(cell: str) -> bool:
        pattern = _get_id_pattern(cell)
        return cell[0].isdigit() or (pattern in id_patterns and bool(pattern or not _COLUMN_NAME.fullmatch(cell)))

    def is_header(cells: list[str]) -> bool:
        """Whether an unmatched row is a title or column names, and not a pair with misspelled ids."""
        has_extension = any(get_stem(cell) != normalize_name(cell) for cell in cells)
        return not has_extension and (len(cells) == 1 or not any(map(resembles_id, cells)))

    def parse_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            return [(reader.line_num, [cell.strip() for cell in row if cell.strip()]) for row in reader]
        except csv.Error as error:
            raise UsageError(f"{path}, line {reader.line_num}: {error}") from None

    def count_matches(delimiter: str) -> int:
        return sum(bool(find_photos(cell)) for _, cells in parse_rows(text[:8192], delimiter) for cell in cells)

    pairs: dict[str, set[str]] = defaultdict(set)
    errors: list[str] = []
    # File names may contain any of the delimiters, so use the one that matches the most photos.
    for line, cells in parse_rows(text, max(",;\t| ", key=count_matches)):
        matches = [find_photos(cell) for cell in cells]
        if not any(matches) and (not cells or _COMMENT.match(cells[0]) or (not pairs and is_header(cells))):
            continue
        group = {name for found in matches for name in found}
        if invalid := [(cell, found) for cell, found in zip(cells, matches, strict=True) if len(found) != 1]:
            for cell, found in invalid:
                cause = f"could be {found[0]} or {found[1]}" if found else "is not among the photos"
                errors.append(f"line {line}: {cell} {cause}")
        elif len(group) == 1:
            errors.append(f"line {line}: {cells[0]} has no paired photo")
        elif len(group) > MAX_PHOTOS_PER_ROW:
            errors.append(f"line {line}: more than the limit of {MAX_PHOTOS_PER_ROW} photos")
        else:
            for name in group:
                pairs[name] |= group - {name}
    raise_if_errors(f"invalid rows in {path}; if one is a header, start it with #", errors)
    if not pairs:
        raise UsageError(f"{path} matches none of the photos; expected rows such as a.jpg,b.jpg")
    return {name: sorted(pairs[name], key=normalize_name) for name in sorted(pairs, key=normalize_name)}


def _get_id_pattern(name: str) -> str:
    """Return a file stem's letters and numbers with each number as 0 (`IMG_012` gives `img0`), or "" with no digit."""
    pattern = re.sub(r"[\W_]", "", re.sub(r"\d+", "0", normalize_name(name).replace("\\", "/").rpartition("/")[2]))
    return pattern.casefold() if "0" in pattern else ""

"""Assignment of image files to the training and validation splits by the names of their directories."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from allaprima.engine.data.files import StrPath, normalize_name, raise_if_errors
from allaprima.engine.data.rules import get_rules_version

Splits = dict[str, dict[str, str]]

# The first of these that exists is the validation split. The others are excluded.
_HELD_OUT_SPLITS = ("val", "test", "eval")
_KEYWORD = (
    r"(?i:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?)|(?P<test>test(?:ing)?)"
    r"|(?P<eval>eval(?:uation)?|dev|h[eo]ld[-_]?out))"
)
_GENERIC_QUALIFIER = r"(?i:\d+|sets?|data(?:set)?|split|images?|imgs?|photos?)"
# A keyword, with or without a domain letter as in CycleGAN: val, trainA, test_C.
_STANDARD_NAME = re.compile(rf"{_KEYWORD}(?:[-_]?(?P<qualifier>[AB]|(?<![A-Z])[C-Z]))?")
# A keyword with any qualifier: train2017, test_cat, trainCat, cat_test. These can also be domains, such as test_tube.
_QUALIFIED_NAMES = (
    re.compile(rf"{_KEYWORD}(?:[-_. ]+|(?<=[a-z])(?=[A-Z])|(?={_GENERIC_QUALIFIER}$))(?P<qualifier>.+)"),
    re.compile(rf"(?P<qualifier>.+?)(?:[-_. ]+|(?<=[a-z])(?=[A-Z])){_KEYWORD}"),
)
# A keyword joined to its qualifier: traina, traincat, cattest. Most such names are words, such as valley and contest.
_JOINED_NAMES = (re.compile(rf"{_KEYWORD}(?P<qualifier>[^\W_].*)"), re.compile(rf"(?P<qualifier>.*?[^\W_]){_KEYWORD}"))


class _SplitName(NamedTuple):
    split: str
    qualifier: str


class _Assignment(NamedTuple):
    split: str  # empty outside every split directory
    group: str  # the directory's path without the split's name
    split_directory: str


def split_images(root: StrPath, names: Sequence[str]) -> Splits:
    """Map "train", and "val" if it exists, to ``{file name: its directory without the split's name}``.

    Raises `UsageError` if a directory could be either a split or training data.
    """
    directories = {name: normalize_name(name.rpartition("/")[0]) for name in names}
    for allow_qualified in (False, True):
        split_names = _find_split_directories(set(directories.values()), allow_qualified)
        assignments = {path: _assign_directory(path, split_names) for path in set(directories.values())}
        held_out = {each.split for each in assignments.values()}.intersection(_HELD_OUT_SPLITS)
        train_directories = {each.split_directory for each in assignments.values() if each.split == "train"}
        if held_out and train_directories:
            break
    errors = _find_ambiguous_directories(assignments, split_names)
    raise_if_errors(f"ambiguous split directories in {root}; rename or move them", errors)

    def select_files(*splits: str, within: Collection[str] = ()) -> dict[str, str]:
        return {
            name: each.group
            for name, path in directories.items()
            if (each := assignments[path]).split in splits and (not within or each.split_directory in within)
        }

    if held_out:
        # A `train` at the top two levels is the whole training split. Otherwise that is everything not held out.
        top_level = {path for path in train_directories if path.count("/") < 2}
        if train_files := select_files("train", within=top_level) if top_level else select_files("train", ""):
            return {"train": train_files, "val": select_files(min(held_out, key=_HELD_OUT_SPLITS.index))}
    elif train_directories and all(_is_train_split(each.split_directory) for path, each in assignments.items() if path):
        return {"train": select_files("train")}
    return {"train": directories}


def infer_domain(path: StrPath, domains: Collection[str]) -> str | None:
    """Return the domain that an image's directory names, or else the one that its nearest split directory implies."""
    parts = [normalize_name(part) for part in Path(os.path.abspath(path)).parent.parts]
    candidates = [parts[-1]]
    for index in reversed(range(1, len(parts))):
        if split_name := _parse_split_name(parts[index], allow_qualified=True):
            candidates += [parts[index], split_name.qualifier]
            if _is_generic(split_name.qualifier):
                candidates += [*parts[index + 1 : index + 2], parts[index - 1]]
            break
        candidates += [split_name.qualifier for split_name in _parse_joined_name(parts[index])]
    return next((name for name in candidates if name in domains), None)


def _parse_split_name(name: str, allow_qualified: bool) -> _SplitName | None:
    for pattern in (_STANDARD_NAME, *(_QUALIFIED_NAMES if allow_qualified else ())):
        if match := pattern.fullmatch(name):
            return _SplitName(_get_split(match), match["qualifier"] or "")
    return None


def _get_split(match: re.Match[str]) -> str:
    return next(split for split in ("train", *_HELD_OUT_SPLITS) if match[split])


def _parse_joined_name(name: str) -> list[_SplitName]:
    """Return each reading of `name`, with a domain letter in upper case. The s of a plural is not a qualifier."""
    matches = filter(None, (pattern.fullmatch(name) for pattern in _JOINED_NAMES))
    readings = [(_get_split(match), match["qualifier"]) for match in matches if match["qualifier"].lower() != "s"]
    return [_SplitName(split, text.upper() if len(text) == 1 else text) for split, text in readings]


def _separate_joined_names(siblings: Collection[str]) -> dict[str, str]:
    """Map the joined names that their `siblings` confirm as splits to regular ones: `traina` gives `train_A`.

    They are confirmed by the training directories A and B, or by a qualifier that both kinds of split have.
    """
    regular = {name: parsed for name in siblings if (parsed := _parse_split_name(name, allow_qualified=True))}
    joined = [(name, parsed) for name in siblings if name not in regular for parsed in _parse_joined_name(name)]
    readings = [*regular.values(), *(parsed for _, parsed in joined)]
    train = {qualifier for split, qualifier in readings if split == "train"}
    held_out = {qualifier for split, qualifier in readings if split != "train"}
    if get_rules_version() < 2 or not (train >= {"A", "B"} or (train & held_out) - {""}):
        return {}
    return {name: f"{split}_{qualifier}" for name, (split, qualifier) in joined if qualifier in train}


def _is_generic(qualifier: str) -> bool:
    return not qualifier or bool(re.fullmatch(_GENERIC_QUALIFIER, qualifier))


def _is_train_split(path: str) -> bool:
    """Whether `path` is a split even without a held-out one. Any other `train_*` is then a domain, as `car` is."""
    return bool(re.fullmatch(r"(?i)train(ing)?([-_]?[ab])?", path.rpartition("/")[2])) and path.count("/") < 2


def _list_prefixes(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[: index + 1]) for index in range(len(parts))] if path else []


def _find_split_directories(directories: Collection[str], allow_qualified: bool) -> dict[str, _SplitName]:
    """Return the split directories by path. A qualified name counts only if its siblings confirm it."""
    children: dict[str, dict[str, str]] = defaultdict(dict)
    for path in {prefix for directory in directories for prefix in _list_prefixes(directory)}:
        parent, _, name = path.rpartition("/")
        children[parent][name] = path
    split_names = {}
    for siblings in children.values():
        regular_names = {name: name for name in siblings} | _separate_joined_names(siblings)
        parsed = {name: match for name, x in regular_names.items() if (match := _parse_split_name(x, allow_qualified))}
        train = {qualifier for split, qualifier in parsed.values() if split == "train"}
        held_out = {qualifier for split, qualifier in parsed.values() if split != "train"}
        all_are_splits = bool(train & held_out or (train and held_out and len(parsed) == len(siblings)))
        for name, (split, qualifier) in parsed.items():
            has_counterpart = split != "train" and qualifier in siblings
            is_standard = _STANDARD_NAME.fullmatch(regular_names[name])
            if all_are_splits or has_counterpart or is_standard or _is_generic(qualifier):
                # A qualifier names a domain only if it distinguishes directories, unlike the year in train2017.
                is_domain = is_standard or qualifier in siblings or len(train) > 1
                is_domain = is_domain or not (qualifier in train or _is_generic(qualifier))
                split_names[siblings[name]] = _SplitName(split, qualifier if is_domain else "")
    return split_names


def _assign_directory(path: str, split_names: dict[str, _SplitName]) -> _Assignment:
    """Assign `path` to the split of its outermost split directory."""
    for prefix in _list_prefixes(path):
        if prefix in split_names:
            split, qualifier = split_names[prefix]
            parts = [prefix.rpartition("/")[0], qualifier, path[len(prefix) + 1 :]]
            return _Assignment(split, "/".join(filter(None, parts)), prefix)
    return _Assignment("", path, "")


def _find_ambiguous_directories(assignments: dict[str, _Assignment], split_names: dict[str, _SplitName]) -> list[str]:
    """Return an error message for each directory that could be either a split or training data."""
    train = {each.group: each.split_directory for each in assignments.values() if each.split == "train"}
    held_out = {path: each for path, each in assignments.items() if each.split in _HELD_OUT_SPLITS}
    unassigned = [path for path, each in assignments.items() if path and not each.split]
    held_out_groups = {each.group for each in held_out.values()}
    held_out_directories = {each.split_directory for each in held_out.values()}
    errors = {
        f"{prefix} is named like a held-out split, but is inside {each.split_directory}"
        for path, each in assignments.items()
        if each.split == "train" and each.group not in held_out_groups
        for prefix in _list_prefixes(path)
        if prefix in split_names and split_names[prefix].split != "train"
    }
    if len(held_out) == len(assignments) and len({each.split for each in held_out.values()}) > 1:
        errors |= {f"{path} is a held-out split, and there is no training split" for path in held_out_directories}
    if not held_out:
        errors |= {
            f"{top_level} has the same subdirectories as {train[group]}, but is not named val or test"
            for top_level, _, group in (path.partition("/") for path in unassigned)
            if group and group in train and "/" not in train[group]
        }
    elif unassigned and not {*map(os.path.dirname, train.values())} & {*map(os.path.dirname, held_out_directories)}:
        errors |= {f"{path} has no held-out split beside it" for path in train.values() if path.count("/") < 2}
    return sorted(errors)

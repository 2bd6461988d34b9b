import os
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest

from allaprima.engine.data import DomainData, ExemplarData, index
from allaprima.engine.data.demo import load_demo_photos, write_demo
from allaprima.engine.data.files import find_images, match_stems
from allaprima.engine.data.rules import use_rules
from allaprima.engine.data.splits import infer_domain
from allaprima.engine.errors import UsageError
from tests.engine.data.helpers import create_image, load_batch, save_image, write_images


def count_files(data):
    return {split: {name: len(files) for name, files in groups.items()} for split, groups in data.files.items()}


@pytest.fixture
def inspected_paths(monkeypatch):
    paths, inspect = [], index._inspect_file
    monkeypatch.setattr(index, "_inspect_file", lambda path, mask: paths.append(path) or inspect(path, mask))
    return paths


def test_scan_follows_links_and_ignores_system_files(tmp_path, loader):
    root = write_images(tmp_path / "my data", "chät/A.JPG", "chät/b c.Jpeg", "chät/deep/er/é.png", "dog/1.TIFF")
    write_images(root, "__MACOSX/dog/1.jpg", ".ipynb_checkpoints/a.png", "dog/.ipynb_checkpoints/a.png")
    write_images(tmp_path, "elsewhere/1.jpg")
    (root / "wild").symlink_to(tmp_path / "elsewhere")
    (root / "dog" / "2.jpg").symlink_to(tmp_path / "elsewhere" / "1.jpg")
    (root / "dog" / "loop").symlink_to(root)
    (root / "notes").mkdir()
    for name in (".DS_Store", "dog/._1.jpg", "dog/Thumbs.db", "dog/labels.txt", "notes/readme.txt"):
        (root / name).write_text("metadata")
    before = sorted(tmp_path.rglob("*"))
    data = DomainData.scan(root, 32)
    assert count_files(data) == {"train": {"chät": 3, "dog": 2, "wild": 1}}
    assert find_images(root) == [path for paths in data.files["train"].values() for path in paths]
    assert load_batch(data, 16, loader=loader)["source"].shape == (16, 3, 32, 32)
    assert sorted(tmp_path.rglob("*")) == before


SPLIT = {"train": {"A": 1, "B": 1}, "val": {"A": 1}}


@pytest.mark.parametrize(
    ("names", "expected", "excluded_count"),
    [
        ("train/A train/B val/A", SPLIT, 0),
        ("Training/A Training/B Validation/A", SPLIT, 0),
        ("train/A train/B test/A", SPLIT, 0),
        ("train/A train/B val/A test/B val/C extra .", SPLIT, 4),
        ("A/train B/train A/val", SPLIT, 0),
        ("trainA trainB testA", SPLIT, 0),
        ("traina trainb testa", SPLIT, 0),
        ("Traina trainB VALa testb valley", SPLIT, 2),
        ("trainA trainB testa", SPLIT, 0),
        ("atrain btrain atest", SPLIT, 0),
        ("TRAINA TRAINB TRAINC TESTC", {"train": {"A": 1, "B": 1, "C": 1}, "val": {"C": 1}}, 0),
        ("traincat traindog testcat", {"train": {"cat": 1, "dog": 1}, "val": {"cat": 1}}, 0),
        ("cattrain dogtrain catval", {"train": {"cat": 1, "dog": 1}, "val": {"cat": 1}}, 0),
        ("traina trainb", {"train": {"A": 1, "B": 1}}, 0),
        ("contest deva strain trainer", {"train": {"contest": 1, "deva": 1, "strain": 1, "trainer": 1}}, 0),
        ("train/A train/B eval/A", SPLIT, 0),
        ("train/A train/B dev/A", SPLIT, 0),
        ("train/A train/B test/A eval/B train_extra/A old/v1/train", SPLIT, 3),
        ("training_set/A training_set/B test_set/A", SPLIT, 0),
        ("seg_train/A seg_train/B seg_test/A seg_pred", SPLIT, 1),
        ("train2014/A train2014/B val2017/A", SPLIT, 0),
        ("A_train B_train A_val", SPLIT, 0),
        ("A B A_val", SPLIT, 0),
        ("A B val/A test/A", SPLIT, 1),
        ("A B A/test", SPLIT, 0),
        ("A/x/train A/x/val B", SPLIT, 0),
        ("trainA trainB trainC testC", {"train": {"A": 1, "B": 1, "C": 1}, "val": {"C": 1}}, 0),
        ("train_cat train_dog test_cat", {"train": {"cat": 1, "dog": 1}, "val": {"cat": 1}}, 0),
        ("trainCat trainDog testCat", {"train": {"Cat": 1, "Dog": 1}, "val": {"Cat": 1}}, 0),
        ("train/car train/test val/test", {"train": {"car": 1, "test": 1}, "val": {"test": 1}}, 0),
        ("bullet_train test_tube valley", {"train": {"bullet_train": 1, "test_tube": 1, "valley": 1}}, 0),
        ("train_interior train_station", {"train": {"train_interior": 1, "train_station": 1}}, 0),
        ("TESTS TRAINS", {"train": {"TESTS": 1, "TRAINS": 1}}, 0),
        ("train/A train/B", {"train": {"A": 1, "B": 1}}, 0),
        ("car train", {"train": {"car": 1, "train": 1}}, 0),
    ],
)
def test_split_directories_are_not_domains(tmp_path, names, expected, excluded_count):
    data = DomainData.scan(write_images(tmp_path, *(f"{name}/1.png" for name in names.split())), 32)
    assert count_files(data) == expected
    assert (f"{excluded_count} in other directories excluded" in data.describe()) == bool(excluded_count)


@pytest.mark.parametrize(
    ("names", "train", "val"),
    [
        ("train2017 val2017 test2017", "train2017", "val2017"),
        ("trainfaces testfaces", "trainfaces", "testfaces"),
        ("train test1", "train", "test1"),
        (". val", ".", "val"),
        ("a a/b/test", "a", "a/b/test"),
        ("set/v1/train set/v1/val", "set/v1/train", "set/v1/val"),
    ],
)
def test_exemplar_data_excludes_held_out_directories(tmp_path, names, train, val):
    files = ExemplarData.scan(write_images(tmp_path, *(f"{name}/1.png" for name in names.split())), 32).files
    actual = {split: [path.parent for paths in groups.values() for path in paths] for split, groups in files.items()}
    assert actual == {"train": [tmp_path / train], "val": [tmp_path / val]}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("cat dog test", "test could be a split or a domain"),
        ("train/cat train/dog samples", "train has only subdirectories"),
        ("train/cat train/dog unseen/cat", "unseen has the same subdirectories as train"),
        ("train/cat train/dog train/cat/test val/cat", "train/cat/test is named like a held-out split"),
        ("car/train car/val train/train train/val", "train/val is named like a held-out split"),
        ("val/cat val/dog test/cat test/dog", "test is a held-out split, and there is no training split"),
        ("a/train b/test c d", "a/train has no held-out split beside it"),
    ],
)
def test_ambiguous_split_layout_raises_usage_error(tmp_path, names, message):
    with pytest.raises(UsageError, match=message):
        DomainData.scan(write_images(tmp_path, *(f"{name}/1.png" for name in names.split())), 32)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "contains no images"),
        (["1.png"], "two or more domains.*none"),
        (["cat/1.png"], "only cat"),
        (["train/1.png", "val/1.png"], "two or more domains"),
    ],
)
def test_fewer_than_two_domains_raise_usage_error(tmp_path, names, message):
    with pytest.raises(UsageError, match=message):
        DomainData.scan(write_images(tmp_path, *names), 32)


def test_first_rules_keep_joined_split_names_as_domains(tmp_path):
    with use_rules(1):
        data = DomainData.scan(write_images(tmp_path, "traina/1.png", "trainb/1.png", "testa/1.png"), 32)
    assert (data.domains, data.rules_version) == (["testa", "traina", "trainb"], 1)
    assert infer_domain(tmp_path / "testa/1.png", data.domains) == "testa"
    assert infer_domain(tmp_path / "testa/1.png", DomainData.scan(tmp_path, 32).domains) == "A"


def test_missing_directory_raises_usage_error(tmp_path):
    for read in (find_images, lambda path: DomainData.scan(path, 32), lambda path: ExemplarData.scan(path, 32)):
        with pytest.raises(UsageError, match="absent does not exist"):
            read(tmp_path / "absent")


def test_file_limit_is_checked_before_decoding(tmp_path, monkeypatch, inspected_paths):
    monkeypatch.setattr("allaprima.engine.data.files.MAX_FILES", 2)
    with pytest.raises(UsageError, match="limit of 2 images"):
        DomainData.scan(write_images(tmp_path, "a/1.png", "a/2.png", "b/1.png"), 32)
    assert not inspected_paths


def test_fingerprint_depends_only_on_names_and_contents(tmp_path):
    root = write_images(tmp_path / "one", "é/1.png", "f/1.png", "f/2.png")
    fingerprints = [DomainData.scan(root, 32).fingerprint]
    copy = shutil.copytree(root, tmp_path / "two", copy_function=shutil.copyfile)
    (copy / "é").rename(copy / unicodedata.normalize("NFD", "é"))
    assert DomainData.scan(copy, 64).fingerprint == fingerprints[0]
    for change in (
        lambda: save_image(create_image(9), root / "f/1.png"),
        lambda: (root / "f/2.png").rename(root / "é/2.png"),
        lambda: (root / "é/2.png").unlink(),
    ):
        change()
        fingerprints.append(DomainData.scan(root, 32).fingerprint)
    assert len(set(fingerprints)) == 4


def test_second_scan_reads_only_modified_files(tmp_path, inspected_paths):
    root = write_images(tmp_path, "a/1.bmp", "b/1.bmp")
    first = DomainData.scan(root, 32)
    assert DomainData.scan(root, 32).groups == first.groups
    assert len(inspected_paths) == 2
    path = root / "a/1.bmp"
    old = path.stat()
    while path.stat().st_ctime_ns == old.st_ctime_ns:  # same length and, as after cp -p, same modification time
        os.utime(save_image(create_image(9), path), ns=(old.st_atime_ns, old.st_mtime_ns))
    assert DomainData.scan(root, 32).fingerprint != first.fingerprint
    assert inspected_paths[2:] == [str(path)]


def test_write_that_keeps_the_timestamps_is_detected(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "get_file_signature", lambda _: "constant")
    monkeypatch.setattr(index, "_TIMESTAMP_RESOLUTION", 3600)
    first = DomainData.scan(write_images(tmp_path, "a/1.bmp", "b/1.bmp"), 32)
    save_image(create_image(9), tmp_path / "a/1.bmp")
    assert DomainData.scan(tmp_path, 32).fingerprint != first.fingerprint


def test_older_files_are_not_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_TIMESTAMP_RESOLUTION", 0)
    first = DomainData.scan(write_images(tmp_path, "a/1.bmp", "b/1.bmp"), 32)
    monkeypatch.setattr(index, "compute_file_digest", pytest.fail)
    assert DomainData.scan(tmp_path, 32).groups == first.groups


def test_file_replaced_during_the_scan_is_not_cached(tmp_path, monkeypatch):
    path, inspect_file = save_image(create_image(), tmp_path / "1.png"), index._inspect_file
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=r"1\.png: changed while it was read"):
        patch.setattr(index, "_inspect_file", lambda *x: create_image(1, 48).save(path) or inspect_file(*x))
        index.scan_files(tmp_path, ["1.png"])
    save_image(create_image(), path)
    assert index.scan_files(tmp_path, ["1.png"])[0].width == 32


def test_concurrent_ranks_scan_each_file_once(tmp_path, inspected_paths):
    root = write_images(tmp_path, *(f"{index % 2}/{index}.png" for index in range(40)))
    with ThreadPoolExecutor(3) as ranks:
        assert len(set(ranks.map(lambda _: DomainData.scan(root, 32).fingerprint, range(3)))) == 1
    assert len(inspected_paths) == 40


def test_corrupt_or_unwritable_cache_is_ignored(tmp_path, cache, monkeypatch):
    root = write_images(tmp_path, "a/1.png", "b/1.png")
    expected = DomainData.scan(root, 32).groups
    (stored,) = cache.rglob("*.index")
    original = stored.read_bytes()
    assert b" 32, 32," in original
    for contents in (original[:90], b"[]", b'{"a/1.png": []}', original.replace(b" 32, 32,", b" 32, 33,")):
        stored.write_bytes(contents)
        assert DomainData.scan(root, 32).groups == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))  # a file, under which even root can write nothing
    assert DomainData.scan(root, 32).groups == expected


@pytest.mark.parametrize(
    ("photos", "masks", "message"),
    [
        ("a/1 b/1", "a/1 b/1", None),
        ("train/1 val/2", "1 2", None),
        ("1 2.5", "x/1 y/2.5", None),
        ("1 2", "1", r"2\.jpg: no image"),
        ("a/1 b/1", "1", r"b/1\.jpg: 1\.png also matches a/1\.jpg"),
        ("1", "x/1 y/1", r"1\.jpg: both"),
        ("a/1 b/2", "b/1 b/2", r"a/1\.jpg: no image"),
    ],
)
def test_match_stems(tmp_path, photos, masks, message):
    root = write_images(tmp_path / "photos", *(f"{name}.jpg" for name in photos.split()))
    directory = write_images(tmp_path / "masks", *(f"{name}.png" for name in masks.split()))
    if message:
        with pytest.raises(UsageError, match=message):
            match_stems(root, find_images(root), directory)
    else:
        assert match_stems(root, find_images(root), directory) == [directory / f"{name}.png" for name in masks.split()]


def test_demo_is_deterministic_and_valid_for_both_dataset_types(tmp_path):
    assert {"chelsea", "coffee", "rocket", "brick"} <= set(load_demo_photos())
    for name in ("one", "two"):
        write_demo(tmp_path / name, ["coffee", "chelsea"], 32)
    one, two = DomainData.scan(tmp_path / "one", 32), DomainData.scan(tmp_path / "two", 32)
    assert (one.domains, one.fingerprint) == (["chelsea", "coffee"], two.fingerprint)
    assert count_files(ExemplarData.scan(tmp_path / "one", 32)) == count_files(one)
    assert set(one.files) == {"train", "val"}
    with pytest.raises(UsageError, match="unknown demo photo 'cat'"):
        write_demo(tmp_path, ["cat"], 32)

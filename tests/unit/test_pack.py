"""multinode pack keeps private data private, and leaves nothing over."""

import multiprocessing
import os
import signal

import pytest
from harness import wait_for
from pictures import write_shades

from multinode import InputError
from multinode.formats.images import decoding
from multinode.tasks.images import ImagesTask
from multinode.tools import pack, tokenize

pytestmark = pytest.mark.quick


@pytest.fixture
def pets(tmp_path):
    before = os.umask(0o022)
    yield write_shades(tmp_path / "home/pets", ["cat/0.png", "cat/1.png", "dog/0.png", "dog/1.png"])
    os.umask(before)


def packed(data, out, **flags):
    pack.main(data, out, None, None, shard_mb=1, **flags)
    return [path.stat().st_mode & 0o777 for path in (out, *out.iterdir())]


@pytest.mark.parametrize(
    "closed, mode", [("dog/1.png", 0o600), ("dog/1.png", 0o640), ("dog", 0o700), ("..", 0o750)]
)
def test_a_copy_is_as_private_as_its_most_private_original(pets, tmp_path, closed, mode):
    assert packed(pets, tmp_path / "open") == [0o755, 0o644]
    (pets / closed).chmod(mode)
    assert packed(pets, tmp_path / "out") == [0o700, 0o600]


def test_a_private_table_link_or_output_folder_stays_private(pets, tmp_path):
    (tmp_path / "out").mkdir(0o700)
    assert packed(pets, tmp_path / "out")[0] == 0o700
    (pets / "a.csv").write_text("path,label\ncat/0.png,ill\ndog/0.png,well")
    (pets / "a.csv").chmod(0o600)
    assert packed(pets / "a.csv", tmp_path / "table") == [0o700, 0o600]
    write_shades(tmp_path / "secret", ["a.png"]).chmod(0o700)
    (pets / "cat/2.png").symlink_to(tmp_path / "secret/a.png")
    assert packed(pets, tmp_path / "linked") == [0o700, 0o600]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_over_after_a_signal(pets, tmp_path, number):
    def stall(images, index):
        (pets / ".reading").touch()
        wait_for((pets / ".go").exists)
        return b"x"

    def pack_slowly():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        decoding.read = stall
        packed(pets, out)

    out = tmp_path / "scratch/out"
    (first := multiprocessing.get_context("fork").Process(target=pack_slowly)).start()
    try:
        wait_for((pets / ".reading").exists)
        assert [path.stat().st_mode & 0o777 for path in out.parent.iterdir()] == [0o700]
        with pytest.raises(InputError, match="another pack"):
            packed(pets, out)
        os.kill(first.pid, number)
    finally:
        (pets / ".go").touch()
        first.join()
    assert first.exitcode and (number == signal.SIGKILL or not os.listdir(out.parent))
    packed(pets, out)
    assert os.listdir(out.parent) == ["out"] and os.listdir(out) == ["train-00000.arrow"]


def test_pack_asks_what_training_would_ask(tmp_path):
    names = [f"{split}/{name}/0.png" for split in ("training_set", "test_set") for name in ("cat", "dog")]
    pets = write_shades(tmp_path / "pets", names)
    with pytest.raises(InputError, match="--class_folder=last"):
        packed(pets, tmp_path / "out")
    packed(pets, tmp_path / "out", class_folder="last")
    task = ImagesTask(data=tmp_path / "out")
    assert task.classes() == ["cat", "dog"] and list(task.datasets()[1].ids) == names[2:]


def test_repeated_or_unreadable_images_are_not_packed(pets, tmp_path):
    (pets / "a.csv").write_text("path,label\ncat/0.png,a\ndog/0.png,b\ncat/0.png,a")
    with pytest.raises(InputError, match="cat/0.png more than once"):
        packed(pets / "a.csv", tmp_path / "out")
    for file in pets.glob("*/*.png"):
        file.write_bytes(b"")
    with pytest.raises(InputError, match="4 of the 4 images"):
        packed(pets, tmp_path / "out")
    assert os.listdir(tmp_path) == ["home"]


@pytest.mark.parametrize("folder, shard", [(0o755, 0o666), (0o700, 0o600)])
def test_tokens_are_as_private_as_the_folder_of_their_text(tmp_path, folder, shard):
    (text := tmp_path / "text/a.txt").parent.mkdir()
    text.touch(), text.chmod(0o644), text.parent.chmod(folder)
    assert tokenize.mode_for([text], tmp_path / "out") == shard

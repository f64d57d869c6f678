"""Where the key comes from, and which key files are refused."""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import NOBODY, as_root

from farcall import rpc
from farcall.rpc import keys
from farcall.tools import cli
from farcall.tools.harness.job_settings import JobSettings

COMMANDS = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


@pytest.fixture(autouse=True)
def key_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "a home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "a home/.config/farcall/key"


def find(secret=None):
    return keys.find_key(secret, trusts_network=False).secret


def save(path, content, mode=0o600):
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    path.chmod(mode)


def test_the_option_comes_before_the_variable_and_that_before_the_file(monkeypatch, key_file):
    save(key_file, b"file")
    assert find() == b"file"
    monkeypatch.setenv("FARCALL_SECRET", "variable")
    assert find() == b"variable"
    assert find("option") == b"option"


@pytest.mark.parametrize("empty", ["", "\n"])
def test_an_empty_value_counts_as_unset(monkeypatch, key_file, empty):
    save(key_file, b"file")
    monkeypatch.setenv("FARCALL_SECRET", empty)
    assert find(empty) == b"file"


def test_the_first_use_makes_a_private_random_key(key_file):
    first = find()
    assert re.fullmatch(rb"[0-9a-f]{64}", first)
    assert find() == first
    assert key_file.stat().st_mode & 0o777 == 0o600
    key_file.unlink()
    assert find() != first


def test_the_configuration_folder_can_be_moved(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "elsewhere"))
    assert find() == (tmp_path / "elsewhere/farcall/key").read_bytes().strip()


def race_for_the_key(home, count):
    os.environ["HOME"] = home
    context = multiprocessing.get_context("fork")
    start = context.Barrier(count)
    found = context.SimpleQueue()

    def rank():
        start.wait()
        found.put(find())

    for _ in range(count):
        if os.fork() == 0:
            rank()
            os._exit(0)
    secrets = {found.get() for _ in range(count)}
    for _ in range(count):
        os.wait()
    return secrets


def test_a_hundred_ranks_that_start_at_once_get_one_key(processes, key_file):
    [secrets] = processes.run(race_for_the_key, (os.environ["HOME"], 100))
    assert secrets == {key_file.read_bytes().strip()}
    assert list(key_file.parent.iterdir()) == [key_file]


def test_a_link_that_nfs_reports_as_failed_still_counts(monkeypatch, key_file):
    """When a reply is lost, NFS repeats the request, and finds the name taken."""
    link = os.link
    monkeypatch.setattr(os, "link", lambda *names: (link(*names), link(*names)))
    assert find() == key_file.read_bytes().strip()


@pytest.mark.parametrize("saved", [b"sesame", b"sesame\n", b"sesame\r\n", b" sesame \n\n", b"\xef\xbb\xbfsesame\r\n"])
def test_a_file_gives_the_same_key_however_it_was_saved(key_file, saved):
    save(key_file, saved)
    assert find() == b"sesame"


def test_a_given_key_with_a_line_ending_is_the_same_key(monkeypatch):
    monkeypatch.setenv("FARCALL_SECRET", "sesame\n")
    assert find() == b"sesame"
    assert find(b"sesame\r\n") == b"sesame"


@pytest.mark.parametrize(
    ("content", "mode", "owner", "fault"),
    [
        (b"sesame", 0o640, None, "can be read or written by other users"),
        (b"sesame", 0o602, None, "can be read or written by other users"),
        (b"\n", 0o600, None, "is empty"),
        ("sesame".encode("utf-16"), 0o600, None, "is not UTF-8 text"),
        pytest.param(b"sesame", 0o600, NOBODY, "belongs to another user", marks=as_root),
    ],
)
def test_a_bad_file_is_refused_with_a_command_that_mends_it(key_file, content, mode, owner, fault):
    save(key_file, content, mode)
    if owner is not None:
        os.chown(key_file, owner, owner)
    with pytest.raises(rpc.RpcError, match=fault) as refused:
        find()
    assert "sesame" not in str(refused.value)
    command = re.search("`(.*)`", str(refused.value))[1]
    subprocess.run(command, shell=True, check=True, capture_output=True, env=os.environ | COMMANDS)
    assert find() == key_file.read_bytes().strip()


def test_with_no_writable_home_the_key_is_in_a_private_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", os.devnull)
    folder = tmp_path / f"farcall-{os.geteuid()}"
    assert find() == (folder / "key").read_bytes().strip()
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("trap", ["open", "link", pytest.param("foreign", marks=as_root)])
def test_a_temporary_folder_that_someone_has_prepared_is_refused(monkeypatch, tmp_path, trap):
    monkeypatch.setenv("HOME", os.devnull)
    folder = tmp_path / f"farcall-{os.geteuid()}"
    if trap == "link":
        folder.symlink_to(tmp_path)
    else:
        folder.mkdir(0o755 if trap == "open" else 0o700)
    if trap == "foreign":
        os.chown(folder, NOBODY, NOBODY)
    with pytest.raises(rpc.RpcError, match="not a private folder.*FARCALL_SECRET"):
        find()


def test_a_job_that_trusts_its_network_has_no_key_but_a_given_one(key_file):
    assert keys.find_key(None, trusts_network=True).secret == b""
    assert keys.find_key("given", trusts_network=True).secret == b"given"
    assert not key_file.exists()


def test_no_repr_shows_the_key():
    holders = [keys.find_key("sesame", False), rpc.RpcBackendOptions(secret="sesame")]
    assert "sesame" not in repr([*holders, JobSettings.from_keywords({"secret": "sesame"})])


def test_the_command_prints_the_key_that_jobs_use(capsys, monkeypatch, key_file):
    assert cli.main(["key"]) == 0
    assert capsys.readouterr().out == key_file.read_text()
    monkeypatch.setenv("FARCALL_SECRET", "sesame")
    cli.main(["key"])
    assert capsys.readouterr().out == "sesame\n"


def test_the_manuals_line_copies_the_key_to_another_host(tmp_path, monkeypatch):
    manual = Path(__file__).parents[2].joinpath("docs/security.md").read_text()
    line = re.search(r"^farcall key \| ssh .*", manual, re.M)[0]
    ssh = 'ssh() { HOME="$OTHER_HOME" sh -c "$2"; }'
    environment = os.environ | COMMANDS | {"OTHER_HOME": str(tmp_path / "node1")}
    subprocess.run(["sh", "-c", f"{ssh}\n{line}"], check=True, env=environment)
    original = find()
    monkeypatch.setenv("HOME", str(tmp_path / "node1"))
    assert find() == original

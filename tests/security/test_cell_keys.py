"""The files by which roles share a cell key, and `tercet serve` passes its own to `tercet profile`."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet_cli import roles
from tercet_cli.cell_keys import find_key, read_key_file, saved_key
from tercet_cli.dispatch import run_command
from tercet_common.errors import StartupError

WORKERS = ["127.0.0.1:1", "[::1]:2"]


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def test_a_key_is_its_owners_alone_for_its_own_workers_and_only_while_they_serve(tmp_path):
    before = os.umask(0)
    try:
        with saved_key("secret", WORKERS):
            assert [find_key(each) for each in [*WORKERS, "127.0.0.1:3"]] == ["secret", "secret", None]
            files = [path for path in tmp_path.rglob("*") if path.is_file()]
            assert [stat.S_IMODE(path.stat().st_mode) for path in files] == [0o600] * 2
    finally:
        os.umask(before)
    assert not any(path.exists() for path in files)


def test_a_key_replaces_one_that_was_left_behind():
    with saved_key("old", WORKERS), saved_key("new", WORKERS):
        assert find_key(WORKERS[0]) == "new"


def test_a_folder_that_cannot_be_written_costs_a_warning(tmp_path, caplog):
    (tmp_path / "tercet").touch()
    with saved_key("secret", WORKERS):
        assert find_key(WORKERS[0]) is None
    assert "cannot save the cell key" in caplog.text


def test_roles_that_start_together_get_one_private_key(tmp_path):
    keys = set()
    for attempt in range(20):
        (folder := tmp_path / str(attempt)).mkdir()
        with ThreadPoolExecutor(8) as pool:
            reads = [pool.submit(read_key_file, folder / "key", may_create=True) for _ in range(8)]
        (key,) = {each.result() for each in reads}
        keys.add(key)
        assert [(path.name, stat.S_IMODE(path.stat().st_mode)) for path in folder.iterdir()] == [
            ("key", 0o600)
        ]
    assert len(keys) == 20


@pytest.mark.parametrize("content", [b"ours", b"ours\n", b"\xef\xbb\xbfours\r\n"])
def test_a_key_file_is_read_as_editors_save_it(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    assert read_key_file(tmp_path / "key", may_create=True) == "ours"


@pytest.mark.parametrize("content", [b"", b"two words", "words".encode("utf-16")])
def test_a_key_file_with_no_key_is_refused_without_being_quoted(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(StartupError, match=r"key must hold one word of printable ASCII$"):
        read_key_file(tmp_path / "key", may_create=True)


def test_a_missing_key_file_is_an_error_where_it_may_not_or_cannot_be_made(tmp_path):
    for path, may_create in ((tmp_path / "key", False), (tmp_path / "absent" / "key", True)):
        with pytest.raises(StartupError, match="No such file"):
            read_key_file(path, may_create=may_create)


def test_a_role_runs_with_the_files_key_unless_it_is_given_one(tmp_path, monkeypatch):
    keys = []
    monkeypatch.setattr(roles, "worker", lambda values: keys.append(values["cell_key"]))
    monkeypatch.setattr("tercet_cli.logs.configure", lambda *_, **__: None)
    for more in ([], ["--cell-key=given"]):
        run_command(["worker", "model", f"--cell-key-file={tmp_path / 'key'}", *more], lambda: None)
    assert keys == [(tmp_path / "key").read_text().strip(), "given"]

"""Reports, states and models are written as by `open(path, "wb")`, and a failure loses nothing."""

import errno
import os
import stat
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import pytest

from fitexpr.report.page import Report

resource = pytest.importorskip("resource", reason="the tests use POSIX users and limits")

OTHER_USER_ID = 54321
IS_ROOT = os.geteuid() == 0
PREVIOUS_CONTENT = b"previous content"
DATA = pl.DataFrame({"y": [1.0, 2, 4], "x": [1.0, 3, 4]})
REPORT = Report([], [], [], "<p>é</p>\n" * 100)


@pytest.fixture(scope="module", params=["report", "state", "model"])
def write(request):
    if request.param == "report":
        return REPORT.save
    stored = DATA.fit.moments("y", "x") if request.param == "state" else DATA.fit.ols("y ~ x")
    return stored.write_parquet


@pytest.fixture
def expected_content(write, tmp_path):
    write(tmp_path / "new")
    return (tmp_path / "new").read_bytes()


@pytest.fixture
def path(expected_content):
    """An existing file. Unlike `tmp_path`, its directory is accessible to every user."""
    with TemporaryDirectory() as directory:
        Path(directory).chmod(0o777)
        path = Path(directory, "output")
        path.write_bytes(PREVIOUS_CONTENT)
        yield path
        assert not list(path.parent.glob("*.tmp"))


@contextmanager
def drop_privileges():
    """Root ignores permissions, so use another effective user ID."""
    user_id = os.geteuid()
    os.seteuid(user_id or OTHER_USER_ID)
    try:
        yield
    finally:
        os.seteuid(user_id)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def get_ownership(path):
    status = path.stat()
    return status.st_uid, status.st_gid, status.st_mode


def test_replacement_is_atomic_and_preserves_owner_and_mode(write, path, expected_content):
    path.chmod(0o640)
    os.utime(path, (0, 0))
    if IS_ROOT:
        os.chown(path, OTHER_USER_ID, OTHER_USER_ID)
    ownership = get_ownership(path)
    with path.open("rb") as concurrent_reader:
        write(path)
        assert concurrent_reader.read() == PREVIOUS_CONTENT
    assert (path.read_bytes(), get_ownership(path)) == (expected_content, ownership)
    assert path.stat().st_mtime > 0


def test_read_only_file_raises_permission_error(write, path):
    if IS_ROOT:
        os.chown(path, OTHER_USER_ID, -1)
    path.chmod(0o444)
    with drop_privileges(), pytest.raises(PermissionError, match="output"):
        write(path)
    assert path.read_bytes() == PREVIOUS_CONTENT


@pytest.mark.skipif(not IS_ROOT, reason="only root can act as two users")
def test_file_of_another_user_requires_permission_and_keeps_owner(write, path, expected_content):
    path.chmod(0o644)
    with drop_privileges(), pytest.raises(PermissionError):
        write(path)
    assert path.read_bytes() == PREVIOUS_CONTENT
    path.chmod(0o666)
    ownership = get_ownership(path)
    with drop_privileges():
        write(path)
    assert (path.read_bytes(), get_ownership(path)) == (expected_content, ownership)


def test_writable_file_in_read_only_directory_is_overwritten(write, path, expected_content):
    path.write_bytes(expected_content * 2)
    path.chmod(0o666)
    path.parent.chmod(0o555)
    with drop_privileges():
        write(path)
    assert path.read_bytes() == expected_content


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_write_to_link_updates_target(write, path, expected_content, create_link):
    create_link(link := path.with_name("link"), path)
    write(link)
    assert link.samefile(path)
    assert path.read_bytes() == expected_content


def test_dangling_symlink_creates_target_and_cyclic_symlink_raises(write, path, expected_content):
    path.unlink()
    (link := path.with_name("link")).symlink_to(path)
    write(link)
    assert path.read_bytes() == expected_content
    path.unlink()
    path.symlink_to(link)
    with pytest.raises(OSError, match=os.strerror(errno.ELOOP)):
        write(link)


def test_fifo_receives_content(write, path, expected_content):
    path.unlink()
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(path)  # The content fits in the pipe's buffer.
        assert reader.read() == expected_content
    assert stat.S_ISFIFO(path.stat().st_mode)


@pytest.mark.parametrize("in_place", [False, True])
def test_failed_write_raises_os_error_and_keeps_content(write, path, in_place):
    if in_place:
        path.with_name("link").hardlink_to(path)
    with limit_file_size(100), pytest.raises(OSError, match=os.strerror(errno.EFBIG)) as raised:
        write(path)
    assert (raised.value.filename, path.read_bytes()) == (str(path), PREVIOUS_CONTENT)


def test_failed_write_creates_no_file(write, path):
    with limit_file_size(100), pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
        write(path.with_name("new"))
    with pytest.raises(IsADirectoryError):
        write(path.parent)
    assert list(path.parent.iterdir()) == [path]


def test_report_requires_html_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"suffix \.html or \.htm, got '.*x\.pdf'"):
        REPORT.save(tmp_path / "x.pdf")
    assert not list(tmp_path.iterdir())
    REPORT.save(str(tmp_path / "x.HTM"))
    assert (tmp_path / "x.HTM").read_bytes() == REPORT.html.encode()

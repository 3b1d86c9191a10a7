import errno
import os
import stat
from pathlib import Path

import pytest

from rocm_accel.cli import errors
from rocm_accel.system.files import is_stream, write_atomically
from tests.support import run_python


def write(path, content="new"):
    """As a command does it."""
    errors.check_writable(path)
    errors.write(path, content)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "file").write_text("old")
    return tmp_path / "file"


@pytest.mark.parametrize("target", ["file", "absent", "new folder/absent"])
def test_a_link_is_followed(file, target):
    (link := file.with_name("link")).symlink_to(target)
    write(link)
    assert link.is_symlink()
    assert not is_stream(link)
    assert (file.parent / target).read_text() == "new\n"


def test_a_hard_link_keeps_the_old_content(file):
    os.link(file, other := file.with_name("other"))
    write(file)
    assert (file.read_text(), other.read_text()) == ("new\n", "old")


def test_a_write_that_stops_halfway_harms_no_hard_link(file):
    os.link(file, other := file.with_name("other"))
    code = f"""
        import pathlib, resource
        from rocm_accel.system.files import write_atomically
        resource.setrlimit(resource.RLIMIT_FSIZE, (2, 2))
        write_atomically(pathlib.Path({str(file)!r}), "longer")
    """
    assert "File too large" in run_python(code, check=False, PYTHONDONTWRITEBYTECODE="1").stderr
    assert {path: path.read_text() for path in file.parent.iterdir()} == {file: "old", other: "old"}


@pytest.mark.skipif(os.getuid() == 0, reason="root may write anywhere")
@pytest.mark.parametrize("protected", ["file", "."])
def test_write_protection_is_refused_before_and_at_the_write(file, protected):
    (file.parent / protected).chmod(0o555)
    with pytest.raises(errors.UsageError, match="cannot write"):
        errors.check_writable(file)
    with pytest.raises(PermissionError):
        write_atomically(file, "new")
    assert file.read_text() == "old"


def test_a_mounted_file_is_refused_before_any_work(file, monkeypatch):
    monkeypatch.setattr(errors, "_MOUNTS", mounts := file.with_name("mounts"))
    mounts.write_text(f"/dev/sda1 {file.parent} ext4 rw 0 0\n/dev/sda1 {file} ext4 rw 0 0\n")
    errors.check_writable(file.with_name("beside"))
    with pytest.raises(errors.UsageError, match="mount its folder"):
        errors.check_writable(file)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_mode_and_owner_stay(file, mode):
    owner = (1234, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())
    os.chown(file, *owner)
    file.chmod(mode)
    write(file)
    status = file.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (mode, *owner)
    assert file.read_text() == "new\n"


def test_a_pipe_is_written_into(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe, b"\x89PNG")
        assert reader.read() == b"\x89PNG"
    assert pipe.is_fifo()
    assert is_stream(pipe)


def test_a_terminal_is_written_into():
    screen, terminal = os.openpty()
    write(Path(os.ttyname(terminal)), b"new")
    assert os.read(screen, 9) == b"new"
    os.close(screen)
    os.close(terminal)


def test_output_that_is_redirected_to_a_log_is_added_to(file):
    with file.open("w") as log:
        (link := file.with_name("stdout")).symlink_to(f"/dev/fd/{log.fileno()}")
        print("before", file=log, flush=True)
        write(link)
        print("after", file=log)
        assert is_stream(link)
    assert file.read_text() == "before\nnew\nafter\n"


def test_the_longest_name_can_be_written(tmp_path):
    write(path := tmp_path / ("n" * 255))
    assert path.read_text() == "new\n"


def failing_with(number):
    def replace(*_):
        raise OSError(number, os.strerror(number))

    return replace


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EBUSY])
def test_a_failure_leaves_the_old_file_and_no_draft(file, monkeypatch, number):
    monkeypatch.setattr(Path, "replace", failing_with(number))
    with pytest.raises(errors.UsageError, match=os.strerror(number)):
        write(file)
    assert (file.read_text(), list(file.parent.iterdir())) == ("old", [file])


def test_a_loop_of_links_is_refused(tmp_path):
    (link := tmp_path / "link").symlink_to("link")
    with pytest.raises(errors.UsageError, match="links form a loop"):
        errors.check_writable(link)
    with pytest.raises(OSError, match="symbolic links"):
        write_atomically(link, "new")
    assert link.is_symlink()

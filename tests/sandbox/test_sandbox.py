import contextlib
import os
import select
import shutil
import signal
import socket
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent

import pytest

import vramgov
from vramgov import _sandbox
from vramgov._sandbox import Sandboxed
from vramgov.dryrun import Card

NOBODY = 65534
# Children start in another folder, where a relative PYTHONPATH finds nothing.
SEARCH_PATH = os.pathsep.join(map(os.path.abspath, sys.path))
PRELUDE = """\
import ctypes, errno, os, shutil, signal, socket, stat, subprocess, sys, time
from pathlib import Path

def error_of(function, *args):
    try:
        function(*args)
    except OSError as error:
        return errno.errorcode[error.errno]
"""


def snapshot(folder: Path) -> dict[str, object]:
    """The change time shows any change of attributes too."""
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        found[str(path)] = (status.st_mode, status.st_mtime_ns, status.st_ctime_ns, content)
    return found


def populate(folder: Path) -> None:
    (folder / "run/step-1/deep").mkdir(parents=True)
    (folder / "run/step-1/deep/weights").write_text("weights")
    (folder / "run/log").write_text("line 1\n")
    (folder / "notes").write_text("notes")
    (folder / "latest").symlink_to("run/step-1")


@pytest.fixture
def temp(monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """Where the copies go. Unlike tmp_path, another user can be let in."""
    with tempfile.TemporaryDirectory() as folder:
        (made := Path(folder).resolve() / "temp").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(made))
        yield made


@pytest.fixture(autouse=True)
def home(temp: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """The current folder, with the user's files."""
    populate(folder := temp.parent / "home")
    monkeypatch.chdir(folder)
    return folder


def python(code: str) -> list[str]:
    return [sys.executable, "-c", PRELUDE + dedent(code)]


def run(command: list[str], env=os.environ, **options) -> tuple[Sandboxed, str]:
    """It must succeed, leave the current folder as it is, and leave no copy behind."""
    before = snapshot(Path.cwd())
    with tempfile.TemporaryFile() as output:
        with Sandboxed(command, env, output=output, **options) as box:
            status = box.wait(200)
        output.seek(0)
        text = output.read().decode()
    assert status == 0, text
    assert snapshot(Path.cwd()) == before
    assert not list(Path(tempfile.gettempdir()).glob("vramgov-sandbox-*"))
    return box, text


# Each prints what it sees, which must be what it sees without the sandbox.
STORIES = {
    "contents": """
        import mmap
        with open("run/log", "a") as log: log.write("line 2\\n")
        with open("notes", "r+b") as notes, mmap.mmap(notes.fileno(), 0) as mapped:
            mapped[:2] = b"NO"
        os.truncate("latest/deep/weights", 3)
        Path("new").write_text("new")
        print(error_of(open, "notes", "x"), error_of(open, "run", "w"), error_of(open, "a/b", "w"))
    """,
    "folders": """
        os.chdir("run/step-1")
        os.rename("../../run", "../../old")
        print(os.getcwd().removeprefix(TOP), os.listdir(), os.path.exists(TOP + "/latest"))
        os.makedirs("../../run/x/y")
        os.chdir("../../run/x")
        os.rename("../../old/step-1", "y/moved")
        print(os.getcwd().removeprefix(TOP), os.readlink("/proc/self/cwd").removeprefix(TOP))
        print(error_of(os.rmdir, "y/moved"), error_of(os.rename, "y", "../../old"))
        shutil.copytree("y", "z")
        os.chdir("y/moved/deep")
        shutil.rmtree(TOP + "/run/x/y")
        print(error_of(os.getcwd), error_of(open, "weights"), error_of(open, "more", "w"))
    """,
    "descriptors": """
        folder = os.open("run", os.O_RDONLY)
        os.close(os.open("made", os.O_CREAT | os.O_WRONLY, 0o600, dir_fd=folder))
        os.rename("log", "step-1/log", src_dir_fd=folder, dst_dir_fd=folder)
        os.rename("run", "old")
        print(sorted(os.listdir(folder)), os.path.samestat(os.fstat(folder), os.stat("old")))
        nameless = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600)
        os.write(nameless, b"nameless")
        os.link(f"/proc/self/fd/{nameless}", "named", dst_dir_fd=folder)
        notes = os.open("notes", os.O_RDONLY)
        Path(f"/dev/fd/{notes}").write_text("reopened")
        print("so far", flush=True)
        with open("/dev/stdout", "a") as out, open("/dev/null", "w"): out.write("by its path\\n")
        os.lseek(1, 0, os.SEEK_END)
    """,
    "attributes": """
        for target in (os.open("notes", os.O_RDONLY), os.open("run", os.O_RDONLY), "run/log"):
            os.chmod(target, 0o750)
            os.chown(target, os.getuid(), os.getgid())
            os.utime(target, (5, 6))
            print(error_of(os.setxattr, target, "user.tag", b"1"))
        os.utime("latest", (7, 8), follow_symlinks=False)
        print([(os.stat(p).st_mtime, os.listxattr(p)) for p in ("notes", "run", "run/log")])
        print(os.lstat("latest").st_mtime, subprocess.check_output(["stat", "-c%a %Y", "run"]))
    """,
    "links": """
        os.link("notes", "hard")
        Path("hard").write_text("both")
        os.symlink(TOP + "/run/log", "soft")
        Path("soft").write_text("through")
        os.symlink("latest/absent", "dangling")
        Path("dangling").write_text("made")
        os.symlink("loop", "loop")
        print(os.stat("notes").st_nlink, Path("latest/../log").read_text(), error_of(open, "loop"))
        for name in ("soft", "latest"): os.remove(name)
    """,
    "long listings": """
        for index in range(1200): Path(f"run/{index:040}").touch()
        seen = 0
        for entry in os.scandir("run"):
            seen += len(os.listdir("run")) > 0 if seen % 400 == 0 else 1
            if entry.is_file(): os.remove(entry)
        print(seen)
    """,
    "databases and locks": """
        import fcntl, sqlite3
        with sqlite3.connect("runs.db") as db:
            db.execute("pragma journal_mode=wal")
            db.execute("insert into runs values (2)")
        print(sqlite3.connect("runs.db").execute("select * from runs").fetchall())
        fcntl.flock(held := open("notes", "a"), fcntl.LOCK_EX)
        print(error_of(fcntl.flock, open("notes", "a"), fcntl.LOCK_EX | fcntl.LOCK_NB))
        for path in Path().glob("runs.db*"): path.unlink()
    """,
    "programs": """
        Path("tool").write_text('#!/bin/sh\\necho ran > "$(dirname "$0")/run/out"')
        os.chmod("tool", 0o755)
        shutil.copy(shutil.which("echo"), "run/echo")
        print(subprocess.check_output("./tool && run/echo hello", shell=True))
        maps = Path("/proc/self/maps").read_text().split()
        shutil.copy(next(word for word in maps if "/libm." in word or "/libm-" in word), "copy.so")
        print(ctypes.CDLL("./copy.so").ilogb(ctypes.c_double(8)))
        for name in ("run/echo", "copy.so"): os.remove(name)
        sys.dont_write_bytecode = True
        print(error_of(os.execv, "notes", ["notes"]))
        Path("written.py").write_text("print('imported')")
        import written
    """,
    "shell": """
        script = '''set -e; mkdir -p run/a/b/c/d/e/f/g; cp -a run copy; mv copy/step-1 moved
            sed -i s/1/one/ run/log; tar cf all.tar run; rm -r run; tar xf all.tar; rm all.tar
            mkfifo pipe; echo piped > pipe & cat pipe; rm pipe; cat <(echo substituted); pwd -P'''
        print(subprocess.check_output(["bash", "-c", script], text=True).replace(TOP, ""))
    """,
}
SURVEY = """
for path in sorted(Path(TOP).rglob("*")):
    mode = path.lstat().st_mode
    print(path.relative_to(TOP), oct(mode), path.read_bytes() if stat.S_ISREG(mode) else "")
"""


@pytest.mark.parametrize("name", STORIES)
def test_changes_look_real_and_are_discarded(name: str, home: Path) -> None:
    populate(twin := home.with_name("twin"))
    for folder in (home, twin) if "databases" in name else ():
        with contextlib.closing(sqlite3.connect(folder / "runs.db")) as db:
            db.executescript("create table runs (id); insert into runs values (1)")
    command = python("TOP = os.getcwd()\n" + dedent(STORIES[name]) + SURVEY)
    with tempfile.TemporaryFile("w+") as output:
        subprocess.run(command, cwd=twin, stdout=output, check=True)
        output.seek(0)
        assert run(command)[1] == output.read()


def test_it_reports_lasting_changes_and_really_writes_shared_folders(home: Path) -> None:
    (shared := home.with_name("shared")).mkdir()
    (shared / "back").symlink_to(home / "notes")
    code = """
        os.mkdir("out"); Path("out/tmp").touch(); os.rename("out/tmp", "out/model")
        Path("brief").touch(); os.remove("brief"); os.remove("run/log")
        Path("../shared/part").write_text("real"); os.rename("../shared/part", "../shared/result")
        Path("../shared/back").write_text("not real")
        assert error_of(os.rename, "notes", "../shared/notes") == "EXDEV"
        assert error_of(os.link, "notes", "../shared/notes") == "EXDEV"
        assert os.listdir("../temp") == []
    """
    box, _ = run(python(code), shared=[shared])
    assert box.changed == [str(home / name) for name in ("notes", "out", "out/model", "run/log")]
    assert (shared / "result").read_text() == "real"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_static_program_built_inside_is_held_too(home: Path) -> None:
    (home / "raw.c").write_text(
        "#define _GNU_SOURCE\n#include <errno.h>\n#include <sys/syscall.h>\n#include <unistd.h>\n"
        "int main() {\n"
        '  if (syscall(SYS_unlinkat, -100, "notes", 0) || !access("notes", F_OK)) return 1;\n'
        "  if (syscall(425, 1, 0) != -1 || errno != ENOSYS) return 2; /* io_uring_setup */\n"
        '  return syscall(452, -100, "run", 0700, 0) != -1 || errno != ENOSYS; /* fchmodat2 */\n'
        "}\n"
    )
    run(["sh", "-c", "(cc -static raw.c || cc raw.c) && ./a.out"])


def test_devices_pipes_and_kernel_files_outside_are_closed(home: Path) -> None:
    os.mkfifo("queue")
    # Nodes without a driver, in place of a GPU and a disk.
    with contextlib.suppress(PermissionError):
        os.mknod("gpu", stat.S_IFCHR | 0o666, os.makedev(60, 0))
        os.mknod("disk", stat.S_IFBLK | 0o666, os.makedev(60, 0))
    closed = [name for name in ("queue", "gpu", "disk") if os.path.exists(name)]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as outsider:
        code = f"""
            for name in {closed}:
                assert error_of(os.open, name, os.O_RDONLY | os.O_NONBLOCK) == "EACCES", name
            assert error_of(open, "/proc/{outsider.pid}/oom_score_adj", "w") == "EACCES"
            Path("/proc/self/comm").write_text("mine")
            assert Path("/proc/self/comm").read_text() == "mine\\n"
            assert len(open("/dev/urandom", "rb").read(4)) == 4 and sys.stdin.read() == ""
            assert open(os.ttyname(os.openpty()[1])).isatty()
            assert error_of(os.kill, {outsider.pid}, signal.SIGTERM) == "EPERM"
            assert error_of(os.kill, os.getppid(), signal.SIGTERM) == "EPERM"
            assert error_of(os.killpg, os.getppid(), signal.SIGTERM) == "EPERM"
            os.kill({outsider.pid}, 0)
            child = subprocess.Popen(["sleep", "100"], start_new_session=True)
            child.send_signal(signal.SIGSTOP)
            assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
            os.killpg(child.pid, signal.SIGKILL)
            assert child.wait() == -signal.SIGKILL
        """
        box, _ = run(python(code))
        assert outsider.poll() is None
    assert box.blocked == [str(home / name) for name in closed]


@pytest.mark.parametrize("network", [False, True])
def test_servers_outside_are_reached_only_with_network(network: bool, home: Path) -> None:
    with contextlib.ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        names = [str(home / "tracker.sock"), f"\0{home}"]
        unix = [stack.enter_context(socket.create_server(n, family=socket.AF_UNIX)) for n in names]
        code = f"""
            datagrams = socket.socket(type=socket.SOCK_DGRAM)
            print(error_of(socket.socket().connect, {tcp.getsockname()}))
            print(error_of(datagrams.sendto, b"loss", {udp.getsockname()}))
            print(error_of(datagrams.sendmsg, [b"loss"], [], 0, {udp.getsockname()}))
            for name in {names}: print(error_of(socket.socket(socket.AF_UNIX).connect, name))
        """
        box, text = run(python(code), network=network)
        servers = [tcp, udp, *unix]
        assert select.select(servers, [], [], 0)[0] == (servers if network else [])
        assert text.split() == ["None" if network else "ECONNREFUSED"] * 5
        ports = [f"127.0.0.1:{server.getsockname()[1]}" for server in (tcp, udp)]
        assert box.blocked == ([] if network else [*ports, names[0], f"@{home}"])


def test_processes_inside_reach_each_other() -> None:
    code = """
        os.makedirs(deep := "d" * 90)
        addresses = [("127.0.0.1", 0), "near", deep + "/far", "\\0" + os.getcwd()]
        for address in addresses:
            family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
            server = socket.create_server(address, family=family)
            for name in (server.getsockname(), address)[: 1 + (family == socket.AF_UNIX)]:
                (client := socket.socket(family)).connect(name)
                client.send(b"x")
                assert server.accept()[0].recv(1) == b"x"
        one, other = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
        one.bind(("127.0.0.1", 0))
        other.sendto(b"ask", one.getsockname())
        one.sendto(b"answer", one.recvfrom(9)[1])
        assert other.recv(9) == b"answer"
        one, other = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2))
        one.bind("datagrams")
        other.sendmsg([b"ask"], [], 0, "datagrams")
        assert one.recv(9) == b"ask"
    """
    assert run(python(code))[0].blocked == []


# It leaves a daemon behind, which holds the output open.
DAEMON = ["sh", "-c", 'mkdir -p a/b; chmod 0 a; (setsid sleep 100 &); echo up; eval "$0"']


@pytest.mark.parametrize("ending", ["exit", "signal", "stop", "supervisor killed"])
def test_nothing_is_left_however_it_ends(ending: str, temp: Path) -> None:
    last = {"exit": "exit 3", "signal": "kill -SEGV $$"}.get(ending, "sleep 100")
    reading, writing = os.pipe()
    with Sandboxed([*DAEMON, last], os.environ, output=writing) as box, open(reading) as output:
        os.close(writing)
        assert output.readline() == "up\n"
        if ending == "supervisor killed":
            box._supervisor.kill()
            with pytest.raises(vramgov.Error, match="supervisor ended with status -9"):
                box.wait(100)
        else:
            if ending == "stop":
                assert box.wait(0.01) is None
                box.stop()
            assert box.wait(100) == {"exit": 3, "signal": -11, "stop": -9}[ending]
            assert str(Path.cwd() / "a") in box.changed
        assert select.select([output], [], [], 50)[0] and output.read() == ""
    assert list(temp.iterdir()) == []


def test_nothing_is_left_when_the_parent_is_killed(temp: Path) -> None:
    code = f"""
        from vramgov._sandbox import Sandboxed
        box = Sandboxed({[*DAEMON, "sleep 100"]}, os.environ, output=1)
        time.sleep(100)
    """
    env = {**os.environ, "TMPDIR": str(temp), "PYTHONPATH": SEARCH_PATH}
    options = {"env": env, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(python(code), **options) as parent:
        assert parent.stdout.readline() == b"up\n"
        assert len(list(temp.iterdir())) == 1
        os.killpg(parent.pid, signal.SIGKILL)
        assert parent.communicate(timeout=50)[0] == b""
    assert list(temp.iterdir()) == []


def test_it_outlives_the_thread_that_started_it() -> None:
    boxes = []
    command = ["sleep", "0.3"]
    thread = threading.Thread(target=lambda: boxes.append(Sandboxed(command, os.environ, output=2)))
    thread.start()
    thread.join()
    assert boxes[0].wait(100) == 0


@pytest.mark.parametrize(
    "code",
    [
        "Path('big').write_bytes(bytes(8 << 20)); time.sleep(100)",
        "os.posix_fallocate(os.open('big', os.O_CREAT | os.O_WRONLY), 0, 8 << 20)",
    ],
)
def test_a_copy_over_the_limit_ends_the_run(code: str, temp: Path) -> None:
    with Sandboxed(python(code), os.environ, output=2, limit_bytes=4 << 20) as box:
        with pytest.raises(vramgov.Error, match=r"more than 4\.00 MiB.*TMPDIR"):
            box.wait(50)
    assert list(temp.iterdir()) == []


def test_what_cannot_be_run_or_isolated_is_refused(home: Path, temp: Path) -> None:
    (home / "garbage").write_text("no program")
    (home / "garbage").chmod(0o755)
    causes = {"absent": "no such command", "./notes": "not executable", "./garbage": "format"}
    for name, cause in causes.items():
        with pytest.raises(vramgov.InvalidInput, match=cause):
            Sandboxed([name], os.environ, output=2)
    # Inside the sandbox, ptrace is refused as it is by a strict container.
    code = """
        from vramgov._sandbox import Error, Sandboxed
        try:
            Sandboxed(["echo", "ran"], os.environ, output=1)
        except Error as error:
            print(error)
    """
    env = {**os.environ, "PYTHONPATH": SEARCH_PATH}
    text = run(python(code), env)[1]
    assert text.startswith("echo was not run") and "refuses ptrace" in text and "ran" not in text
    temp.rmdir()
    with pytest.raises(vramgov.Error, match=r"cannot be isolated.*TMPDIR"):
        Sandboxed(["true"], os.environ, output=2)


@pytest.mark.skipif(os.getuid() != 0, reason="needs files of two users")
def test_an_ordinary_user_has_just_their_rights(
    home: Path, temp: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    class AsNobody(subprocess.Popen):
        def __init__(self, *args, **options) -> None:
            super().__init__(*args, user=NOBODY, group=NOBODY, extra_groups=[], **options)

    monkeypatch.setattr(_sandbox, "_SUPERVISOR", shutil.copy(_sandbox._SUPERVISOR, temp.parent))
    monkeypatch.setattr(subprocess, "Popen", AsNobody)
    (home / "public").mkdir()
    for name in ("public/theirs", "public/writable", "run/step-1/locked"):
        (home / name).write_text("old\n")
    modes = {"..": 0o755, "../temp": 0o777, "public": 0o1777, "public/writable": 0o666}
    for name, mode in {**modes, "run/step-1/locked": 0o444, "latest/deep": 0o555}.items():
        (home / name).chmod(mode)
    for path in [home / "run", *(home / "run").rglob("*")]:
        os.chown(path, NOBODY, NOBODY)
    script = """
        no() { if (eval "$1") 2>/dev/null; then echo "allowed: $1"; fi; }
        no 'echo > notes'; no 'touch new'; no 'rm -f notes'; no 'mv run old'; no 'chmod 777 notes'
        no 'rm -f public/theirs'; no 'echo > latest/locked'; no 'touch latest/deep/new'
        set -e
        echo new >> public/writable; echo new > public/mine; echo new > latest/deep/weights
        no 'rm -f latest/deep/weights'; no 'touch new'; no 'unshare -U true'
        chmod u+w latest/locked latest/deep; echo new >> latest/locked; touch latest/deep/new
        cat public/writable latest/locked; stat -c %u public run
        rm -r run/*; mkdir -p run/a/b; chmod 0 run/a; ls run
    """
    text = run(["sh", "-c", script], {"PATH": os.defpath})[1]
    assert text.split() == ["old", "new", "old", "new", "0", str(NOBODY), "a"]


def test_torch_trains_and_saves_on_the_dry_run_gpu(home: Path) -> None:
    shutil.copy(Path(__file__).with_name("train.py"), home)
    with Card() as card:
        env = card.environ({**os.environ, "PYTHONPATH": SEARCH_PATH})
        ledger = Path(env["VRAMGOV_DRYRUN_LEDGER"])
        box, _ = run([sys.executable, "train.py"], env, shared=[ledger.parent])
    assert {str(home / "notes"), str(home / "run/step-1/deep/weights")} <= set(box.changed)

"""Each script is run under python and under `tui run`, and must not be able to tell."""

import codecs
import subprocess
import sys

import pytest

from tests.support.processes import Terminal, alive, scripts_lines, wait_until

IDENTITY = """
import os, sys
print(sys.argv, __name__, __file__, __package__, os.getcwd(), sys.path, sys.flags.optimize)
print(sorted(globals()), sys.modules["__main__"].__dict__ is globals(), sys.stdout.encoding)
"""
ENDINGS = {
    "exception": ("def f():\n    raise ValueError('é')\nf()", 1),
    "exit status": ("raise SystemExit(7)", 7),
    "exit message": ("raise SystemExit('no data')", 1),
    "syntax error": ("def f(:\n", 1),
    "threads and atexit": (
        """
        import atexit, threading
        atexit.register(print, "atexit")
        def outlive():
            threading.main_thread().join()
            print("thread")
        threading.Thread(target=outlive).start()
        """,
        0,
    ),
    "spawned child": (
        """
        import multiprocessing
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=print, args=["child"])
            child.start()
            child.join()
        """,
        0,
    ),
}


def same_as_python(work, target, arguments=(), **options):
    plain = work.python(*target, *arguments, **options)
    watched = work.tui("run", *target, "--", *arguments, **options)
    assert watched.stdout == plain.stdout
    assert scripts_lines(watched.stderr or b"") == (plain.stderr or b"")
    assert watched.returncode == plain.returncode
    return watched


@pytest.mark.parametrize(
    ("file", "target"),
    [
        ("my runs/entraînement 1.py", ["my runs/entraînement 1.py"]),
        ("package/train.py", ["-m", "package.train"]),
        ("app/__main__.py", ["app"]),
    ],
)
def test_argv_main_path_and_cwd(work, file, target):
    work.write(IDENTITY, file)
    done = same_as_python(work, target, ["--seed", "1", "two words", "--", ""])
    assert b"'--seed', '1', 'two words', '--', ''] __main__" in done.stdout


@pytest.mark.parametrize("name", ENDINGS)
def test_endings(work, name):
    source, code = ENDINGS[name]
    assert same_as_python(work, [work.write(source)]).returncode == code


@pytest.mark.parametrize(
    "source",
    [
        codecs.BOM_UTF8 + "x = '''é\r\n'''\r\nprint(ascii(x))\r\n".encode(),
        "# coding: latin-1\nx = '''é\n'''\nprint(ascii(x))\n".encode("latin-1"),
    ],
)
def test_bom_crlf_and_coding_lines(work, source):
    (work.folder / "train.py").write_bytes(source)
    assert same_as_python(work, ["train.py"]).stdout == b"'\\xe9\\n'\n"


@pytest.mark.parametrize("file", ["engine.py", "engine/__init__.py", "engine/loop.py"])
def test_the_users_own_engine_wins_in_the_script_and_never_in_the_command(work, file):
    work.write("print('their engine')", file)
    module = "engine.loop" if "loop" in file else "engine"
    work.env["PYTHONPATH"] = "."
    done = work.tui("run", work.write(f"import {module}"))
    assert (done.returncode, done.stdout) == (0, b"their engine\n")


def test_stdin_and_every_byte_pass_through(work):
    script = work.write("import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())")
    data = bytes(range(256)) * 1000 + b"\xff\xfe no newline"
    assert same_as_python(work, [script], input=data).stdout == data


def test_a_descriptor_given_to_the_command_reaches_the_script(work):
    work.write("data", "data.txt")
    script = work.write("import os, sys; print(os.read(int(sys.argv[1]), 9))")
    with open(work.folder / "data.txt") as file:
        done = work.tui("run", script, "--", str(file.fileno()), pass_fds=[file.fileno()])
    assert done.stdout == b"b'data'\n"


def test_merged_streams_keep_their_order(work):
    script = work.write("import os\nfor i in range(2000): os.write(1 + i % 2, b'%d\\n' % i)")
    done = work.tui("run", script, stderr=subprocess.STDOUT)
    assert scripts_lines(done.stdout) == b"".join(b"%d\n" % i for i in range(2000))


def test_on_a_terminal_the_script_sees_one_and_reads_from_it(work):
    script = work.write("""
        import os
        print([os.isatty(fd) for fd in (0, 1, 2)], tuple(os.get_terminal_size()))
        print("got", input("name? "))
    """)
    terminal = Terminal(work, "run", script, "--headless")
    terminal.expect("name? ")
    terminal.type("ada\n")
    assert terminal.wait() == 0
    assert b"[True, True, True] (120, 40)\r\n" in terminal.seen
    assert b"got ada\r\n" in terminal.seen


def test_on_pipes_it_sees_no_terminal_and_our_lines_have_no_colour(work):
    done = work.tui("run", work.write("import os; print(os.isatty(1), os.isatty(2))"))
    assert done.stdout == b"False False\n"
    assert done.stderr.startswith(b"tui: running train.py (seed ") and b"\x1b" not in done.stderr


def test_a_background_child_outlives_a_normal_end_and_can_still_print(work):
    work.write(
        """
        import os, time
        while not os.path.exists("go"):
            time.sleep(0.01)
        print("late")
        """,
        "child.py",
    )
    script = work.write_fake(
        "Path('pid').write_text(str(subprocess.Popen([sys.executable, 'child.py']).pid))"
    )
    with work.start("run", script) as process:
        assert process.wait() == 0
        assert alive(pid := int(work.read("pid")))
        work.touch("go")
        assert process.stdout.read() == b"late\n"
    wait_until(lambda: not alive(pid))


def test_the_seed_fixes_string_hashes_unless_the_user_has(work):
    script = work.write("print(hash('a'))")
    seeded = work.tui("run", script, "--seed", "5").stdout
    work.env["PYTHONHASHSEED"] = "5"
    assert work.python(script).stdout == seeded
    assert work.tui("run", script, "--seed", "6").stdout == seeded


@pytest.mark.parametrize("users", [{}, {"PYTHONHASHSEED": "5"}])
def test_our_hash_seed_does_not_show_to_the_script_or_its_children(work, users):
    work.env |= users
    script = work.write("""
        import multiprocessing, os, subprocess
        def show():
            print([item for item in os.environ.items() if "HASH" in item[0]], flush=True)
        if __name__ == "__main__":
            show()
            subprocess.run("echo ${PYTHONHASHSEED-unset}", shell=True)
            multiprocessing.get_context("spawn").Process(target=show).start()
    """)
    same_as_python(work, [script])


def test_hashes_repeat_in_ranks_and_spawned_children_and_differ_between_them(work):
    script = work.write("""
        import multiprocessing, os, subprocess, sys
        def show(*_):
            print(hash("a"), "PYTHONHASHSEED" in os.environ, flush=True)
        if "RANK" in os.environ:
            show()
        elif __name__ == "__main__":
            for rank in "01":  # as torchrun starts them
                given = {"RANK": rank, "TORCHELASTIC_RUN_ID": "id"}
                subprocess.run([sys.executable, __file__], env=os.environ | given)
            child = multiprocessing.get_context("spawn").Process(target=show)
            child.start()
    """)
    first, second = (work.tui("run", script, "--seed", "5").stdout for _ in range(2))
    assert first == second and len(set(first.splitlines())) == first.count(b"False") == 3


def test_windows_gets_one_sentence(work):
    launch = "import sys, tui.launch; sys.platform = 'win32'; tui.launch.main()"
    done = work.python("-c", launch, "run", "accum")
    assert done.returncode == 2 and done.stderr.startswith(b"tui: Windows is not supported")
    assert done.stderr.count(b"\n") == 1


def test_the_command_imports_no_torch_and_its_help_almost_nothing(work):
    def imported(*args):
        done = work.tui(*args, command=[sys.executable, "-X", "importtime", "-m", "tui"])
        assert done.returncode == 0
        return {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}

    assert imported("--help") & {"click", "torch", "textual", "rich", "msgspec"} == {"click"}
    modules = imported("run", work.write(""), "--device", "cpu")
    assert modules & {"msgspec", "torch", "textual"} == {"msgspec"}

"""run_code against the real interpreter as a local process. Plots need a guest: see tests/sdk."""

import json
import socket
import subprocess
import sys

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from tests.agent.harness import AGENT, eventually, free_port, stop_tree

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port, folder = free_port(), tmp_path_factory.mktemp("interpreter")
    options = ["--port", str(port), "--environment-file", folder / "environment.json"]
    process = subprocess.Popen([sys.executable, AGENT / "interpreter/__main__.py", *options], cwd=folder)
    try:
        eventually(listening)
        yield port, folder
    finally:
        stop_tree(process)


@pytest.fixture
def box(front, interpreter):
    front.port_options["port"] = interpreter[0]
    return front.sandbox(Sandbox)


def printed(execution):
    assert execution.error is None
    return "".join(execution.logs.stdout)


def test_state_is_kept_and_the_last_expression_is_the_result(box):
    first = box.run_code("x = 20\ndef double(n): return 2 * n")
    second = box.run_code("double(x) + 2")
    assert (first.results, second.text) == ([], "42")
    assert second.execution_count == first.execution_count + 1
    assert box.run_code("x;").results == []
    assert box.run_code("'text'").text == "text"
    assert box.run_code("{'a': [1]}").results[0].json == {"a": [1]}
    assert box.run_code("import asyncio\nawait asyncio.sleep(0, 'awaited')").text == "awaited"
    assert box.run_code("import pickle\npickle.loads(pickle.dumps(double))(1)").text == "2"


def test_all_output_arrives_whoever_writes_it(box):
    code = (
        "import os, sys\nprint('雪' * 100000)\nos.system('echo child')\nprint('e', end='', file=sys.stderr)"
    )
    execution = box.run_code(code)
    assert (printed(execution), execution.logs.stderr) == ("雪" * 100000 + "\nchild\n", ["e"])


def test_output_streams_while_the_code_runs(box, tmp_path):
    code = f"import os, time\nprint('waiting')\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.01)"
    assert (
        printed(box.run_code(code, on_stdout=lambda _: (tmp_path / "go").touch(), timeout=60)) == "waiting\n"
    )


def test_errors_name_the_users_line_and_keep_the_state(box):
    error = box.run_code("kept = 1\nkept / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "kept / 0" in error.traceback
    assert "kernel.py" not in error.traceback
    for code, name in {
        "def (": "SyntaxError",
        "raise SystemExit": "SystemExit",
        "input()": "EOFError",
    }.items():
        assert box.run_code(code).error.name == name
    assert box.run_code("kept").text == "1"


def test_rich_results_and_display(box):
    box.run_code("class R:\n def _repr_html_(self): return '<b>'\n def _repr_png_(self): return b'png'")
    shown, main = box.run_code("display(1)\nR()").results
    assert (shown.text, shown.is_main_result) == ("1", False)
    assert (main.html, main.png, main.is_main_result) == ("<b>", "cG5n", True)


def test_notebook_syntax(box):
    assert printed(box.run_code("%matplotlib inline\nfor _ in 'ab':\n    !echo \"it's\"")) == "it's\n" * 2
    assert printed(box.run_code("print('''\n!text''')")) == "\n!text\n"
    assert printed(box.run_code("%%bash\necho a\necho b")) == "a\nb\n"
    assert "%timeit is not supported" in box.run_code("%timeit 1").error.value


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; print(os.getenv('BOX', ''), os.getenv('CALL', ''))"),
        ("bash", 'echo "$BOX $CALL"'),
    ],
)
def test_variables_come_from_the_sandbox_and_the_call(box, interpreter, language, code):
    box.run_code("", language=language)
    (interpreter[1] / "environment.json").write_text(json.dumps({"BOX": f"{language}'$(id)"}))
    assert printed(box.run_code(code, language=language, envs={"CALL": "`id`"})) == f"{language}'$(id) `id`\n"
    assert printed(box.run_code(code, language=language)) == f"{language}'$(id) \n"


@pytest.mark.parametrize(
    ("language", "define", "spin", "show"),
    [
        ("python", "v = 5", "while True: pass", "print(v)"),
        ("bash", "v=5", "while :; do sleep 1; done", "echo $v"),
    ],
)
def test_a_timeout_interrupts_the_code_and_keeps_the_state(box, language, define, spin, show):
    box.run_code(define, language=language)
    with pytest.raises(TimeoutException):
        box.run_code(spin, language=language, timeout=0.5)
    assert printed(box.run_code(show, language=language, timeout=60)) == "5\n"


def test_bash_reports_failure_and_other_languages_are_refused(box):
    assert box.run_code("(exit 7)", language="bash").error.value == "7"
    with pytest.raises(SandboxException, match="'r' is not supported"):
        box.run_code("1", language="r")


def test_contexts_are_separate_and_can_be_restarted_and_removed(box, tmp_path):
    context = box.create_code_context(cwd=str(tmp_path))
    assert box.run_code("import os; own = os.getcwd(); own", context=context).text == str(tmp_path)
    assert box.run_code("own").error.name == "NameError"
    assert context in box.list_code_contexts()
    box.restart_code_context(context)
    assert box.run_code("own", context=context).error.name == "NameError"
    box.remove_code_context(context)
    with pytest.raises(NotFoundException):
        box.run_code("1", context=context)
    with pytest.raises(SandboxException, match="not a directory"):
        box.create_code_context(cwd=str(tmp_path / "missing"))


def test_a_context_that_dies_says_so_and_starts_again(box):
    context = box.create_code_context()
    error = box.run_code("import os; os.system('sleep 5 &'); os._exit(3)", context=context).error
    assert (error.name, "exit status 3" in error.value) == ("ContextEnded", True)
    assert box.run_code("1 + 1", context=context).text == "2"

"""run_code against the real interpreter as a local process. tests/sdk runs it in its template."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from tests.agent.harness import AGENT, stop_tree
from tests.support.npm import SCRIPTS, node_js
from tests.support.proxy import free_ports
from tests.support.service import eventually

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def serving(folder, *options):
    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port = free_ports(1)[0]
    options = ["--port", str(port), "--environment-file", folder / "environment.json", *options]
    # The host's /etc/profile may reset PATH.
    (folder / ".profile").write_text(f"export PATH={shlex.quote(os.environ['PATH'])} FROM_PROFILE=yes\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "MPL"))}
    command = [sys.executable, AGENT / "interpreter/__main__.py", *options]
    process = subprocess.Popen(command, cwd=folder, env=env | {"HOME": str(folder)})
    try:
        eventually(listening, 120)
        yield port
    finally:
        stop_tree(process)


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interpreter")
    with serving(folder, "--preload") as port:
        yield port, folder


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
        "exit(1); kept = 2": "SystemExit",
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
    assert printed(box.run_code("name = 'x'\n!echo {name} $name")) == "x x\n"
    assert printed(box.run_code("def f(local):\n    !echo {local}\nf(3)")) == "3\n"
    assert box.run_code("lines = !echo a; echo b\nlines").results[0].json == ["a", "b"]
    assert box.run_code("!exit 3\n_exit_code").text == "3"
    assert box.run_code("    indented = 4\n    indented").text == "4"
    assert "per loop" in printed(box.run_code("%timeit -n1 -r1 1"))
    assert "number of items" in printed(box.run_code("len?"))
    assert printed(box.run_code("%%capture kept\nprint('quiet')")) == ""
    assert box.run_code("%%bash\nexit 2").error.name == "CalledProcessError"
    assert "`%nothing` not found" in box.run_code("%nothing").error.value


def test_the_kernel_is_ipykernels_and_shows_nothing_of_its_warm_up(front, tmp_path):
    with serving(tmp_path, "--preload") as front.port_options["port"]:
        box = front.sandbox(Sandbox)
        code = "import ipykernel.ipkernel as k\n[isinstance(get_ipython().kernel, k.IPythonKernel), len(In)]"
        first = box.run_code(code)
        assert (first.results[0].json, first.execution_count) == ([True, 2], 1)
        assert box.run_code("import sys; [Out[1] is _, 'pandas' in sys.modules]").results[0].json == [
            True,
            True,
        ]


@pytest.mark.parametrize("change", ["variable", "profile"])
def test_a_preloaded_kernel_gives_way_if_it_missed_a_setting(front, tmp_path, change):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/mine.py").write_text("VALUE = 7")
    with serving(tmp_path, "--preload") as front.port_options["port"]:
        if change == "variable":
            (tmp_path / "environment.json").write_text(json.dumps({"PYTHONPATH": f"{tmp_path}/elsewhere"}))
        else:
            (tmp_path / ".profile").write_text(f"export PYTHONPATH={tmp_path}/elsewhere")
        assert front.sandbox(Sandbox).run_code("import mine; mine.VALUE").text == "7"


def test_tasks_run_between_cells(box, tmp_path):
    work = f"async def work():\n await asyncio.sleep(0.01)\n open('{tmp_path}/ran', 'w').close()\n return 5"
    assert box.run_code(f"import asyncio\n{work}\nt = asyncio.create_task(work())").error is None
    eventually((tmp_path / "ran").exists)
    assert box.run_code("await t").text == "5"


@pytest.mark.parametrize(
    "code",
    [
        "asyncio.run(five())",
        "asyncio.get_event_loop().run_until_complete(five())",
        "asyncio.new_event_loop().run_until_complete(five())",
        "asyncio.set_event_loop(loop := asyncio.new_event_loop())\n"
        "loop.run_until_complete(asyncio.gather(five()))[0]",
        "asyncio.get_event_loop().close(); 5",
    ],
)
def test_a_cell_may_run_a_loop_as_a_script_does(box, code):
    box.run_code("import asyncio\nasync def five(): return await asyncio.sleep(0.001, 5)")
    assert box.run_code(code).text == "5"
    box.run_code("t = asyncio.ensure_future(five())")
    assert box.run_code("await t").text == "5"


def test_nest_asyncio_does_no_harm(box):
    context = box.create_code_context()
    code = "import asyncio, nest_asyncio\nnest_asyncio.apply()\nasyncio.run(asyncio.sleep(0.001, 5))"
    assert box.run_code(code, context=context).text == "5"
    assert box.run_code("await asyncio.sleep(0.001, 6)", context=context).text == "6"


def test_a_task_that_never_yields_is_interrupted_by_the_next_timeout(box):
    box.run_code("import asyncio\nasync def spin():\n while True: pass\nt = asyncio.create_task(spin())")
    with pytest.raises(TimeoutException):
        box.run_code("1", timeout=0.5)
    assert box.run_code("t.done()", timeout=60).text == "True"


def test_processes_forked_by_a_cell_do_not_answer_for_it(box):
    box.run_code("import multiprocessing\ndef square(n): return n * n")
    pool = "with multiprocessing.Pool(2) as pool: found = pool.map(square, [2, 3])\nfound"
    assert box.run_code(pool).text == "[4, 9]"
    execution = box.run_code("import os\nchild = os.fork()\nchild and os.waitpid(child, 0)\nbool(child)")
    assert [result.text for result in execution.results] == ["True"]


def test_what_is_installed_for_the_user_can_be_imported_by_the_next_cell(box, tmp_path):
    packages = Path(box.run_code("import site; site.getusersitepackages()").text)
    assert box.run_code("import plain").error.name == "ModuleNotFoundError"
    packages.mkdir(parents=True)
    (packages / "plain.py").touch()
    (packages / "editable.pth").write_text(str(tmp_path))
    (tmp_path / "edited.py").touch()
    assert box.run_code("import plain, edited").error is None


def test_results_keep_every_item_and_every_format(box):
    assert json.loads(box.run_code("list(range(3000))").text) == list(range(3000))
    code = "display({'x/own': {'n': __import__('numpy').int64(1)}, 'text/markdown': '*'}, raw=True)"
    (shown,) = box.run_code(code).results
    assert (shown.markdown, shown.extra) == ("*", {"x/own": {"n": 1}})
    (table,) = box.run_code("import pandas\npandas.DataFrame({'a': [1, 2]})").results
    assert (table.data, "<table" in table.html) == ({"a": [1, 2]}, True)


def test_a_picture_is_a_result_though_a_desktop_viewer_is_installed(box, tmp_path):
    (tmp_path / "xdg-open").symlink_to("/bin/true")
    code = f"import os, PIL.Image\nos.environ['PATH'] = {str(tmp_path)!r} + ':' + os.environ['PATH']\n"
    (picture,) = box.run_code(code + "PIL.Image.new('RGB', (2, 2)).show()").results
    assert picture.png.startswith("iVBOR")


def test_each_figure_is_one_result(box):
    def pictures(code):
        execution = box.run_code(code)
        assert execution.error is None
        return sum(bool(result.png) for result in execution.results)

    assert pictures("import matplotlib.pyplot as plt\nplt.plot([1]); plt.show(); plt.plot([2]);") == 2
    assert pictures("figure = plt.figure(); plt.plot([1])\nfigure") == 1
    assert pictures("plt.switch_backend('Agg'); plt.plot([1]);") == 1
    assert pictures("%matplotlib inline\nplt.plot([1]);") == 1
    assert pictures("1") == 0


def chart_of(box, code):
    execution = box.run_code(f"import matplotlib.pyplot as plt, pandas\n{code}\nplt.show()")
    assert execution.error is None
    return execution.results[0].chart


def test_charts_of_points(box):
    code = (
        "plt.plot([1, 2, 3], [4, None, 9], label='a'); plt.axhline(5); plt.title('T'); plt.xlabel('Time (s)')"
    )
    chart = chart_of(box, f"{code}; plt.yscale('log')")
    assert (chart.type, chart.title, chart.x_label, chart.x_unit) == ("line", "T", "Time (s)", "s")
    assert (chart.x_scale, chart.y_scale, len(chart.x_ticks)) == ("linear", "log", len(chart.x_tick_labels))
    assert [(line.label, line.points) for line in chart.elements] == [("a", [(1, 4), (3, 9)])]
    chart = chart_of(box, "plt.colorbar(plt.scatter(['p', 'q'], [1, 2], c=[1, 2]))")
    assert (chart.type, chart.x_scale) == ("scatter", "categorical")
    assert chart.elements[0].points == [("p", 1), ("q", 2)]
    days = "pandas.date_range('2024-03-01', periods=3)"
    for code in (f"plt.plot({days}, [1, 2, 3])", f"pandas.Series([1, 2, 3], {days}).plot()"):
        chart = chart_of(box, code)
        assert (chart.x_scale, chart.elements[0].points[1][0][:13]) == ("datetime", "2024-03-02T00")


def test_charts_of_bars_pies_and_several_axes(box):
    table = "pandas.DataFrame({'g': [1, 2], 'h': [3, 4]}, ['a', 'b'])"
    for kind in ("bar", "barh"):
        bars = [(bar.group, bar.label, bar.value) for bar in chart_of(box, f"{table}.plot.{kind}()").elements]
        assert bars == [("g", "a", 1), ("g", "b", 2), ("h", "a", 3), ("h", "b", 4)]
    code = "_, (a, b, c) = plt.subplots(3); a.pie([1, 3], labels='xy'); b.bar(['k'], [2]); c.imshow([[1]])"
    chart = chart_of(box, f"{code}; plt.suptitle('All')")
    pie, bar, picture = chart.elements
    assert (chart.type, chart.title, picture.type) == ("superchart", "All", "unknown")
    assert [(part.label, part.angle) for part in pie.elements] == [("x", 90), ("y", 270)]
    assert (bar.elements[0].label, bar.elements[0].value) == ("k", 2)


@pytest.mark.parametrize("options", ["", "vert=False", "patch_artist=True, notch=True, showmeans=True"])
def test_box_charts(box, options):
    chart = chart_of(box, f"plt.boxplot([[1, 2, 3, 4, 50], [5, 6, 7, 8, 9]], {options})")
    assert [list(vars(element).values()) for element in chart.elements] == [
        ["1", 1, 2, 3, 4, 4, [50]],
        ["2", 5, 6, 7, 8, 9, []],
    ]


@pytest.mark.parametrize(
    "code",
    [
        "set -e; false; echo on",
        "set -e\nf() { false; echo on; }\ng() { f; echo on; }\nfor _ in 1 2; do g; done",
        "set -euo pipefail; false | cat; echo on",
        "set -e; x=$(false); echo on",
        "set -e; (false; echo on); echo on",
    ],
)
def test_set_e_stops_a_bash_cell_and_keeps_the_state(box, code):
    context = box.create_code_context(language="bash")
    box.run_code("kept=1", context=context)
    execution = box.run_code(code, context=context)
    assert (execution.error.name, execution.error.value) == ("ExitStatus", "1")
    assert execution.logs.stdout + execution.logs.stderr == []
    assert printed(box.run_code("false || echo $kept", context=context)) == "1\n"
    assert box.run_code("false; echo on", context=context).logs.stdout == []
    assert printed(box.run_code("set +e; false; echo on", context=context)) == "on\n"


def test_a_failure_in_bash_leaves_its_traces_for_the_next_command(box):
    code = 'true | (exit 3) | (exit 4) ; echo "$? ${PIPESTATUS[*]}"; ls -d /missing 2>&-; echo "$_"'
    assert printed(box.run_code(code, language="bash")) == "4 0 3 4\n/missing\n"


def test_set_x_shows_only_the_cells_commands(box):
    def trace(code):
        lines = "".join(box.run_code(code, context=context, envs={"A": "b"}).logs.stderr).splitlines()
        return [line.lstrip("+ ") for line in lines]

    context = box.create_code_context(language="bash")
    assert trace("set -x; echo one") == ["echo one"]
    assert trace("false; echo two") == ["false", "echo two"]
    assert trace("set -e; false") == ["set -e", "false"]
    assert trace("set +x") == ["set +x"]
    assert trace("echo three") == []


def test_javascript(box, interpreter):
    def run(code):
        return box.run_code(code, language="javascript")

    assert run("const x = 20; let y = 1").results == []
    assert run("let y = await Promise.resolve(2); x * y + 2").text == "42"
    assert run("({a: [1, '雪']})").results[0].json == {"a": [1, "雪"]}
    assert printed(run("console.log('雪'.repeat(100000))")) == "雪" * 100000 + "\n"
    (interpreter[1] / "own.js").write_text("exports.value = 'mine'")
    assert run("require('./own').value").text == "mine"
    assert run("(await import('node:path')).basename('/a/import(b)')").text == "import(b)"
    error = run("null.field").error
    assert (error.name, "kernel.js" in error.traceback) == ("TypeError", False)
    assert run("await Promise.reject(new RangeError('no'))").error.value == "no"
    assert run("let (").error.name == "SyntaxError"
    assert "late" in "".join(
        run("setTimeout(() => late); await new Promise(r => setTimeout(r, 20))").logs.stderr
    )
    assert run("x").text == "20"


def test_a_language_that_the_sandbox_lacks_is_named(front, tmp_path):
    with serving(tmp_path) as front.port_options["port"]:
        (tmp_path / ".profile").write_text("PATH=/nowhere")
        with pytest.raises(SandboxException, match=r"javascript context cannot start.*node: not found"):
            front.sandbox(Sandbox).run_code("1", language="js")


def test_a_sandbox_with_no_interpreter_names_the_template(front, monkeypatch):
    front.port_options["port"] = port = free_ports(1)[0]
    monkeypatch.setattr("lifecycle.api.envd.routes.INTERPRETER_PORT", port)
    with pytest.raises(TimeoutException, match="needs the template code-interpreter-v1"):
        front.sandbox(Sandbox).run_code("1")


@pytest.mark.parametrize(("language", "code"), [("python", "!env"), ("bash", "env")])
def test_a_context_has_the_environment_of_a_login_shell(box, language, code):
    names = {line.partition("=")[0] for line in printed(box.run_code(code, language=language)).splitlines()}
    assert "FROM_PROFILE" in names
    assert not (names - set(os.environ)) & {"MPLBACKEND", "TERM", "CLICOLOR", "PAGER"}


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; print(os.getenv('BOX', ''), os.getenv('CALL', ''))"),
        ("bash", 'echo "$BOX $CALL"'),
        ("javascript", "console.log(process.env.BOX, process.env.CALL ?? '')"),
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
        ("python", "import asyncio; v = 5", "await asyncio.sleep(900)", "print(v)"),
        ("bash", "v=5", "while :; do sleep 1; done", "echo $v"),
        ("bash", "v=5", "timeout 900 sleep 900", "echo $v"),
        ("javascript", "v = 5", "while (true);", "console.log(v)"),
        ("javascript", "v = 5", "await new Promise(() => {})", "console.log(v)"),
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


def test_the_javascript_sdk(box, front):
    assert node_js(front.url, SCRIPTS / "interpreter.cjs", box.sandbox_id) == "passed\n"

"""e2b-code-interpreter on its template. tests/agent covers the interpreter's edges without a VM."""

import asyncio
import base64

import httpx
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

from tests.sdk.wheel import WHEEL_NAME, wheel
from tests.support.npm import SCRIPTS, node_js
from tests.support.service import Service, scratch_folder, seeded_store

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.timeout(1200)]

_DRAW = "import random, numpy; [random.random(), numpy.random.random()]"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with (
        scratch_folder(tmp_path_factory, "interpreter") as folder,
        Service(seeded_store(folder / "store", ["code-interpreter-v1"]), folder / "node") as service,
    ):
        yield service


@pytest.fixture(scope="module")
def sandbox(node):
    with Sandbox.create(timeout=1800, envs={"OWN": "mine"}, **node.opts) as created:
        yield created


def test_sandboxes_of_one_template_draw_different_numbers(node, sandbox):
    async def elsewhere():
        async with await AsyncSandbox.create(**node.opts) as other:
            return await other.run_code(_DRAW)

    ours, theirs = sandbox.run_code(_DRAW), asyncio.run(elsewhere())
    assert len({*ours.results[0].json, *theirs.results[0].json}) == 4


def test_each_cell_has_a_checkpoint_and_is_undone_with_its_variables(node):
    with Sandbox.create(metadata={"snapbox.checkpointCommands": "true"}, **node.opts) as sandbox:
        sandbox.run_code("x = 1")
        sandbox.run_code("x = 2\n1 / 0")
        cells = [(one.command, one.exit_code) for one in node.client.history(sandbox.sandbox_id)[:2]]
        assert cells == [("x = 2\n1 / 0", 1), ("x = 1", 0)]
        node.client.undo(sandbox.sandbox_id)
        assert sandbox.run_code("x").text == "1"


def test_state_outlives_errors_and_pauses(sandbox):
    sandbox.files.write("helper.py", "VALUE = 41")
    assert sandbox.run_code("import helper; x = helper.VALUE; print('set')").logs.stdout == ["set\n"]
    assert sandbox.run_code("x / 0").error.name == "ZeroDivisionError"
    sandbox.pause()
    sandbox.connect()
    assert sandbox.run_code("x + 1").text == "42"


def test_code_runs_as_the_user_with_the_sandboxs_variables(sandbox):
    code = "import os; [os.getuid(), os.getcwd(), os.environ['OWN'], 'SSL_CERT_FILE' in os.environ]"
    assert sandbox.run_code(code).results[0].json == [1000, "/home/user", "mine", True]
    assert sandbox.run_code("echo $OWN", language="bash").logs.stdout == ["mine\n"]


def test_plots_and_tables_come_back_as_results(sandbox):
    code = "import matplotlib.pyplot as plt\nplt.plot([1, 4, 9])\nplt.show()\n_ = plt.imshow([[1, 2]])"
    execution = sandbox.run_code(code)
    assert (execution.error, execution.logs.stderr) == (None, [])
    shown, left_open = (base64.b64decode(result.png) for result in execution.results)
    assert shown[:4] == left_open[:4] == b"\x89PNG"
    assert shown != left_open
    (table,) = sandbox.run_code("import pandas\npandas.DataFrame({'a': [1, 2]})").results
    assert (table.data, "<table" in table.html) == ({"a": [1, 2]}, True)


@pytest.mark.long
def test_contexts(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("import os; os.getcwd()", context=context).text == "/tmp"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("os", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    assert context not in sandbox.list_code_contexts()


def test_the_interpreters_port_needs_a_token(node, sandbox):
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49999"}
    assert (
        httpx.post(f"{node.url}/execute", json={"code": "1"}, headers=route, timeout=120).status_code == 401
    )


@pytest.mark.long
def test_a_wheel_installed_by_one_cell_is_imported_by_the_next(sandbox):
    sandbox.files.write(WHEEL_NAME, wheel())
    assert "Successfully installed" in "".join(sandbox.run_code(f"%pip install ./{WHEEL_NAME}").logs.stdout)
    assert sandbox.run_code("import tiny\n!tiny").logs.stdout == ["tiny\n"]


def test_a_context_has_the_environment_of_a_command(sandbox):
    def variables(text):
        return {line for line in text.splitlines() if not line.startswith(("_=", "SHLVL="))}

    expected = variables(sandbox.commands.run("env").stdout)
    for language, code in (("python", "!env"), ("bash", "env")):
        assert variables("".join(sandbox.run_code(code, language=language).logs.stdout)) == expected


def test_charts_and_javascript_with_debians_versions(sandbox):
    (bars,) = sandbox.run_code("import pandas\npandas.Series([3], ['a']).plot.bar();").results
    assert [(bar.label, bar.value) for bar in bars.chart.elements] == [("a", 3)]
    code = "const { sep } = await import('node:path'); sep"
    assert sandbox.run_code(code, language="javascript").text == "/"


@pytest.mark.long
def test_a_context_that_runs_out_of_memory_says_so(sandbox):
    code = "hoard = []\nwhile True: hoard.append(b'x' * (64 << 20))"
    assert "ran out of memory" in sandbox.run_code(code, context=sandbox.create_code_context()).error.value


@pytest.mark.long
def test_the_interpreter_comes_back_after_a_reboot(sandbox):
    sandbox.pause()
    sandbox.connect(on_resume="reboot")
    assert sandbox.run_code("import os; os.environ['OWN']").text == "mine"


def test_the_javascript_sdk(node):
    assert node_js(node.url, SCRIPTS / "interpreter.cjs") == "passed\n"

"""Builds from an image, a Dockerfile and E2B's SDK, on real guests and two nodes with one store."""

import base64
import io
import itertools
import json
import os
import re
import struct
import subprocess
from contextlib import redirect_stderr, redirect_stdout

import e2b
import httpx
import pytest

from lifecycle.cli import main
from lifecycle.cli.demo import folder_bytes
from lifecycle.machine import Host
from lifecycle.templates import Templates
from lifecycle.templates.cache import BuildCache
from snapstore.sparse import data_ranges
from snapstore.store import Store
from tests.machine.guests import Guest
from tests.service.guests import run
from tests.support.containers import PASSWORD, USERNAME, Layout, Registry, busybox_layer, entry, tar_of
from tests.support.guest import guest_parts, qemu
from tests.support.npm import SCRIPTS, node_js
from tests.support.service import Service, scratch_folder, seeded_store
from tests.teams.conftest import refused

pytestmark = [pytest.mark.guest, pytest.mark.slow]

NET_RAW = 1 << 13
DOCKERFILE = """\
ARG TAG=1
FROM {registry}/tiny:$TAG
ARG WORD=default
ENV PATH=/opt/tools:$PATH GREETING="$FROM_IMAGE and more"
USER root
RUN ! grep -w 1000 /etc/passwd && echo app:x:1000:50::/home/app:/bin/sh >>/etc/passwd; sleep 999 & \\
    echo "$WORD" >/word; echo step >>/run/kept; wget closed.test; echo step output
COPY --chown=app --chmod=750 tool* notes /opt/tools/
USER app
WORKDIR site
HEALTHCHECK CMD test -s started
CMD date +%s%N >>started; exec sleep 1000
"""


class Cluster:
    def __init__(self, folder, registry, one, two):
        self.folder, self.registry, self.one, self.two = folder, registry, one, two

    def snapbox(self, node, *arguments):
        """The command, in this process, for someone who has run `docker login`."""
        out, errors = io.StringIO(), io.StringIO()
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(errors):
            patch.setenv("DOCKER_CONFIG", self.registry.logged_in["DOCKER_CONFIG"])
            status = main([*map(str, arguments), "--url", node.url, "--key", node.key])
        return subprocess.CompletedProcess(arguments, status, out.getvalue(), errors.getvalue())

    def build(self, node, name, dockerfile, *options):
        (path := self.folder / "context/Dockerfile").write_text(
            dockerfile.format(registry=self.registry.host)
        )
        return self.snapbox(node, "template", "build", name, "--dockerfile", path, "--memory=128", *options)

    def snapshot(self, name):
        return self.one.http.get(f"/v2/templates/{name}").json()["snapshot"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """With the template `app`, built from the Dockerfile on the first node."""
    qemu(), guest_parts()
    with scratch_folder(tmp_path_factory, "builds") as folder, Registry(folder / "registry") as registry:
        capable = {
            "SCHILY.xattr.security.capability": struct.pack("<5I", 0x02000001, NET_RAW, 0, 0, 0).decode()
        }
        busybox = guest_parts().kernel.busybox.read_bytes()
        apk = b'#!/bin/sh\nshift 3; for name; do echo "echo $name ran" >/bin/$name; chmod +x /bin/$name; done'
        upper = tar_of(
            entry("capable/grep", busybox, mode=0o755, pax_headers=capable),
            entry("bin/apk", apk, mode=0o755),
            entry("run/kept", b"image\n"),
        )
        layout = Layout(folder / "layout")
        config = {
            "Env": ["FROM_IMAGE=the image's"],
            "User": "4321:staff",
            "WorkingDir": "/srv",
            "Cmd": ["false"],
        }
        registry.push(layout.name(layout.image([busybox_layer(), upper], **config)), "tiny:1")
        (folder / "context/notes").mkdir(parents=True)
        (folder / "context/tool").write_text("#!/bin/bash\n[[ -n $BASH_VERSION ]] && echo tool ran\n")
        for name in ("notes/ünï code.txt", "notes/left-out.log", "tool.log"):
            (folder / "context" / name).write_text("text")
        (folder / "context/.dockerignore").write_text("**/*.log\n")
        store, options = (
            seeded_store(folder / "store", templates=()),
            ["--registry", f"http://{registry.host}"],
        )
        with Service(store, folder / "one", *options) as one, Service(store, folder / "two", *options) as two:
            made = Cluster(folder, registry, one, two)
            made.first = made.build(one, "app", DOCKERFILE, "--build-arg", "WORD=given")
            assert made.first.returncode == 0, made.first.stderr
            made.first_snapshot = made.snapshot("app")
            yield made


def test_a_dockerfile_becomes_a_running_sandbox(cluster):
    assert cluster.first.stdout == "app\n" and "\n  step output\n" in cluster.first.stderr
    with cluster.two.create("app") as sandbox:
        script = """id -un; pwd; echo "$GREETING|${WORD-unset}"; cat /word; tool; ls /opt/tools
            stat -c '%u %g %a' /opt/tools/tool; /capable/grep CapEff /proc/self/status
            ps | grep -o 'slee[p] [0-9]*'; wc -l <started; id -u user"""
        assert run(sandbox, script).splitlines() == [
            *("app", "/srv/site", "the image's and more|unset", "given", "tool ran", "tool", "ünï code.txt"),
            *("1000 50 750", f"CapEff:\t{NET_RAW:016x}", "sleep 1000", "1", "1001"),
        ]


def test_a_step_runs_behind_the_gateway(cluster):
    assert re.search(r"wget: .*403 .*default", cluster.first.stderr)
    first = cluster.one.http.get("/v2/templates/app").json()["buildID"]
    lines = cluster.one.client.audit(f"build-{first}", kind="request")
    assert [(line["action"], line["host"]) for line in lines] == [("deny", "closed.test")]


def test_an_unchanged_rebuild_on_another_node_runs_no_step(cluster):
    (cluster.folder / "context/tool").touch()
    again = cluster.build(cluster.two, "copy", DOCKERFILE, "--build-arg", "WORD=given")
    assert again.returncode == 0 and "  step output" not in again.stderr and "Booting" not in again.stderr
    assert cluster.snapshot("copy") == cluster.first_snapshot


@pytest.fixture(scope="module")
def failed(cluster):
    """A second build of `app`, whose last step fails."""
    failing = DOCKERFILE.replace("USER app\n", "RUN touch /half; echo the cause >&2; exit 3\n")
    return cluster.build(cluster.two, "app", failing, "--build-arg", "WORD=given")


def test_a_failed_build_leaves_the_template_and_names_the_step_before(cluster, failed):
    assert failed.returncode == 1 and "(cached)" in failed.stderr
    assert re.search(r"Dockerfile line 9 \(RUN touch.*exited with status 3:\s+the cause", failed.stderr)
    assert cluster.snapshot("app") == cluster.first_snapshot
    name = re.search(r"app:([0-9a-f-]{36})", failed.stderr)
    with cluster.one.create(name[0]) as sandbox:
        assert run(sandbox, "id -un; echo $WORD; ls /word /half 2>/dev/null; tool").split("\n") == [
            *("root", "given", "/word", "tool ran")
        ]
    assert "the cause" in cluster.snapbox(cluster.one, "template", "builds", "app", name[1]).stdout


def test_no_build_succeeds_unless_a_command_runs_in_the_result(cluster):
    dockerfile = 'FROM {registry}/tiny:1\nUSER root\nRUN ["rm", "/bin/busybox"]\nHEALTHCHECK CMD false\n'
    broken = cluster.build(cluster.one, "broken", dockerfile)
    assert broken.returncode == 1 and "no command runs in the result" in broken.stderr
    assert "HEALTHCHECK has no effect" in broken.stderr
    assert not e2b.Template.exists("broken", **cluster.one.opts)


def build_image(cluster, name, key=None, **fields):
    """The lines of the answer."""
    login = {"type": "registry", "username": USERNAME, "password": PASSWORD}
    request = {"image": f"{cluster.registry.host}/tiny:1", "registryLogin": login, "memoryMB": 128, **fields}
    reply = cluster.two.http.put(
        f"/templates/{name}", json=request, headers={"X-API-Key": key or cluster.two.key}
    )
    return [json.loads(line) for line in reply.text.splitlines()]


def test_the_cache_serves_neither_another_team_nor_a_caller_without_credentials(cluster):
    *_, last = build_image(cluster, "stolen", registryLogin=None)
    assert "refuses these credentials" in last["error"]["message"]

    # With too small a quota for a guest, the build ends at the first step that it would have to run.
    key = cluster.two.client.create_key("rival", "user", share_store=True)["key"]
    cluster.two.client.set_quota("rival", memory_mib=64)
    first, *_, last = build_image(cluster, "same", key)
    assert first["progress"] == f"FROM {cluster.registry.host}/tiny:1" and last["error"]["code"] == 429


def test_an_image_keeps_its_user_directory_and_variables_and_shares_its_pages(cluster):
    before_bytes = folder_bytes(cluster.folder / "store")
    lines = build_image(cluster, "plain")
    assert lines[0]["progress"].endswith("(cached)") and "template" in lines[-1], lines
    assert folder_bytes(cluster.folder / "store") - before_bytes < 0.05 * before_bytes
    with cluster.two.create("plain") as sandbox:
        assert run(sandbox, 'id -u; id -g; pwd; echo "$FROM_IMAGE"').split("\n") == [
            "4321",
            "50",
            "/srv",
            "the image's",
        ]
        sandbox.files.write("/tmp/mine", "text")
        assert run(sandbox, "stat -c %u /tmp/mine") == "4321"


@pytest.fixture
def taking_turns(cluster, monkeypatch):
    """Sends each request of the SDK to the other node than the last."""
    ports, send = (
        itertools.cycle(httpx.URL(node.url).port for node in (cluster.one, cluster.two)),
        httpx.Client.send,
    )

    def turn(client, request, **options):
        request.url = request.url.copy_with(port=next(ports))
        return send(client, request, **options)

    monkeypatch.setattr(httpx.Client, "send", turn)


def test_the_sdk_builds_whichever_node_each_request_reaches(cluster, taking_turns):
    options, logs = cluster.one.opts, []
    checks = (
        e2b.wait_for_port(8000),
        e2b.wait_for_process("httpd"),
        e2b.wait_for_url("http://localhost:8000/tool"),
    )
    ready = " && ".join(check.get_cmd() for check in checks)
    template = (
        e2b.Template(file_context_path=cluster.folder / "context")
        .from_image(f"{cluster.registry.host}/tiny:1", USERNAME, PASSWORD)
        .set_envs({"PLACE": "$HOME/www $(id) 'a\\b'"})
        .copy("tool", "www/", mode=0o644)
        .run_cmd("echo run by $(id -un) in $PWD; git status")
        .set_start_cmd("httpd -f -p 8000 -h ~/www", ready)
    )
    built = e2b.Template.build(template, "web:v1", memory_mb=128, on_build_logs=logs.append, **options)
    assert {"  run by user in /home/user", "  git ran"} <= {line.message for line in logs}
    assert e2b.Template.exists("web:v1", **options) and not e2b.Template.exists("web:default", **options)
    assert e2b.Template.get_build_status(built, **options).status == "ready"
    with cluster.two.create("web:v1") as sandbox:
        script = 'echo "$PLACE"; stat -c "%U %a" www/tool; wget -qO- 127.0.0.1:8000/tool | head -1'
        assert run(sandbox, script).split("\n") == ["/home/user/www $(id) 'a\\b'", "user 644", "#!/bin/bash"]

    image = f"{cluster.registry.host}/tiny:1"
    node_js(
        cluster.one.url,
        SCRIPTS / "template.cjs",
        cluster.folder / "context",
        image,
        USERNAME,
        PASSWORD,
        ready,
    )
    assert cluster.snapshot("from-node") == cluster.snapshot("web:v1")

    on_top = e2b.Template().from_template("web:v1").set_start_cmd("echo no port; exit 7", "false")
    with pytest.raises(e2b.BuildException, match="start command exited with status 7:\nno port"):
        e2b.Template.build(on_top, "web:v2", memory_mb=128, **options)
    assert [build.status for build in e2b.Template.list_builds("web", **options).next_items()] == [
        "error",
        "ready",
    ]


def test_another_size_is_built_once_from_the_disk_before_the_start_command(cluster):
    with cluster.one.create("app", cpu_count=2, memory_mb=256) as sandbox:
        assert sandbox.get_info().memory_mb == 256
    with cluster.two.create("app", cpu_count=2, memory_mb=256) as sandbox:
        script = "nproc; free | awk '/Mem/ {print $2}'; wc -l <started; cat /run/kept"
        cpus, memory_kib, starts, *kept = run(sandbox, script).split()
        assert (cpus, starts, kept) == ("2", "1", ["image", "step"]) and int(memory_kib) > 128 << 10
    events = [event for node in (cluster.one, cluster.two) for event in node.events()]
    assert sum("done once" in str(event) for event in events) == 1


def test_the_registrys_password_is_in_no_snapshot_record_or_log(cluster):
    secrets = [PASSWORD.encode(), base64.b64encode(f"{USERNAME}:{PASSWORD}".encode())]
    folder = cluster.folder / "reader"
    with Store(cluster.folder / "store", cache=folder / "cache", spool=folder / "spool") as store:
        contents = [record.value for record in store.records.list()]
        assert any(b"step output" in content for content in contents)
        store.restore(cluster.snapshot("app"), into=folder)
    contents += [node.log.read_bytes() for node in (cluster.one, cluster.two)]
    contents += [(folder / "mem").read_bytes(), cluster.first.stderr.encode()]
    with (folder / "disk").open("rb") as disk:
        contents += [os.pread(disk.fileno(), length, start) for start, length in data_ranges(disk.fileno())]
    assert not [secret for secret in secrets for content in contents if secret in content]
    assert not [*cluster.folder.glob("*/machines/running/*/auth.json")]


def test_a_template_outlives_the_cache_and_its_host(cluster, failed):
    """It comes last, since it empties the cache."""
    folder, said = cluster.folder / "three", []
    with (
        Store(cluster.folder / "store", cache=folder / "cache", spool=folder / "spool") as store,
        Host(store, folder / "machines", qemu()) as host,
    ):
        BuildCache(store, age_s=0).sweep()
        store.gc()
        assert store.list("build-cache/") == []
        before_failure = {"templateID": re.search(r"app:[0-9a-f-]{36}", failed.stderr)[0]}
        refused(cluster.two.http.post("/v2/sandboxes", json=before_failure), 404, "expired")

        host.fingerprint["version"] = "a later one"
        assert host.refusal(store.show(cluster.snapshot("app")))
        ours = Templates(host).resolve("app")
        assert Templates(host).resolve("app", said.append) == ours and said == []
        with Guest(host.start(ours.snapshot)) as guest:
            assert guest.run("cat /word; ps | grep -c 'app .*[s]leep 1000$'").split() == ["given", "1"]
    assert cluster.snapshot("app") != ours.snapshot

"""Tags, teams, uploads, the status of builds and the cache's expiry, on nodes whose guests are simulated."""

import json
import os
import re
import socket
import time
import uuid

import e2b
import httpx
import pytest

from lifecycle.templates.cache import BuildCache
from lifecycle.templates.names import Name
from lifecycle.templates.records import Details, Launch, TemplateRecords, new_branch
from snapstore.errors import NotFound
from snapstore.store import Store
from tests.support.containers import Layout, entry, program, tar_of
from tests.support.npm import e2b_command
from tests.support.service import eventually, scratch_folder
from tests.support.simulated import SimulatedService, simulated_store
from tests.teams.conftest import Member, refused

pytestmark = pytest.mark.slow

E2B_FIELDS = """templateID buildID cpuCount memoryMB diskSizeMB public aliases names createdAt updatedAt
    createdBy lastSpawnedAt spawnCount buildCount envdVersion buildStatus"""
BOUNDS = ("--max-sandbox-cpus", "2", "--max-sandbox-memory", "1G", "--registry", "none")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with (
        scratch_folder(tmp_path_factory, "template-routes") as folder,
        Store(simulated_store(folder / "store"), cache=folder / "cache", spool=folder / "spool") as store,
    ):
        store.folder = folder
        yield store


@pytest.fixture(scope="module")
def node(store):
    with SimulatedService(store.location, store.folder / "node", *BOUNDS) as node:
        yield node


@pytest.fixture(scope="module")
def teams(node):
    with httpx.Client() as http:
        yield [
            Member(node.client.create_key(team, "user", share_store=True), http)
            for team in ("acme", "rival", "default")
        ]


def plant(store, name, *tags, team="default", **details):
    """Lists a copy of the simulated `base` as a build, and returns its id."""
    records, name = TemplateRecords(store), Name(team, name)
    (base,) = records.get(Name("default", "base")).builds
    store.fork(base.branch, branch := new_branch(name))
    build = base.model_copy(
        update={"branch": branch, "template": base.template.model_copy(update={"name": name.name})}
    )
    made = Details(**{"id": str(uuid.uuid4()), "asked": time.time(), "launch": Launch(), **details})
    records.change(name, lambda listed: listed.add(build, made, tags), "replaced", branch)
    return made.id


def test_tags_move_and_a_build_with_none_is_deleted(store, node):
    options = node.opts
    old, new = plant(store, "app", "default", "stable"), plant(store, "app", "next")
    late = plant(store, "app", "next", "late", asked=1)

    def tags():
        return {tag.tag: tag.build_id for tag in e2b.Template.get_tags("app", **options)}

    assert tags() == {"default": old, "stable": old, "next": new, "late": late}
    assert e2b.Template.assign_tags("app:next", ["default", "Stable"], **options).build_id == new
    e2b.Template.remove_tags("app", "late", **options)
    assert (
        tags() == dict.fromkeys(["default", "stable", "next"], new) and len(store.list("templates/app/")) == 1
    )
    assert node.create("app:stable").get_info().template_id == "app:stable"
    assert node.create(f"App:{new}").kill()

    info = e2b.Template.get_info("app", **options)
    assert (info.spawn_count, info.default_build.build_id) == (2, new)
    assert [
        build.build_id for build in e2b.Template.list_builds("app", tags=["next"], **options).next_items()
    ] == [new]
    assert [t.template_id for t in e2b.Template.list(limit=1, **options).next_items()] == ["app"]
    assert set(E2B_FIELDS.split()) <= node.http.get("/templates").json()[0].keys()
    refused(
        node.http.post("/v2/sandboxes", json={"templateID": "app:late"}),
        404,
        "has the tags default, next, stable",
    )
    with pytest.raises(e2b.TemplateException, match="default cannot be removed"):
        e2b.Template.remove_tags("app", "default", **options)
    assert e2b.Template.delete("app", **options) and not e2b.Template.delete("app", **options)
    assert not e2b.Template.exists("app", **options) and store.list("templates/app/") == []
    assert e2b.Template.exists("code-interpreter-v1", **options)


def test_deleting_the_default_tag_takes_no_other_tag_with_it(store, node):
    plant(store, "pair", "default")
    plant(store, "pair", "v2")
    refused(node.http.delete("/templates/pair:default"), 400, "has other tags")
    assert {tag.tag for tag in e2b.Template.get_tags("pair", **node.opts)} == {"default", "v2"}
    for tag in ("v2", "default"):
        assert node.http.delete(f"/templates/pair:{tag}").status_code == 204
    assert store.list("templates/pair/") == []


def test_a_team_has_its_own_templates_until_it_publishes_one(store, node, teams):
    acme, rival, ordinary = teams
    plant(store, "tool", "default", team="acme")
    assert [t["templateID"] for t in acme.ok(node, "GET", "/templates")] == ["base", "tool"]
    assert "tool" not in rival(node, "GET", "/v2/templates").text + node.http.get("/templates").text
    for name in ("tool", "acme/tool", "@acme/tool"):
        refused(rival(node, "POST", "/v2/sandboxes", json={"templateID": name}), 404)
        refused(rival(node, "GET", f"/v2/templates/{name}"), 404)

    assert acme.ok(node, "PATCH", "/v2/templates/tool", json={"public": True}) == {"names": ["acme/tool"]}
    assert rival.create(node, templateID="acme/tool")
    refused(rival(node, "PATCH", "/v2/templates/acme/tool", json={"public": False}), 404)
    refused(rival(node, "POST", "/templates/tags", json={"target": "acme/tool", "tags": ["x"]}), 404)
    refused(rival(node, "POST", "/v3/templates", json={"name": "acme/tool"}), 400, "another team")
    for name in ("acme/tool", "base", "default/base"):
        refused(rival(node, "DELETE", f"/templates/{name}"), 404)
    refused(ordinary(node, "DELETE", "/templates/base"), 403, "only the operator")
    refused(ordinary(node, "POST", "/v3/templates", json={"name": "base"}), 403, "only the operator")


def test_e2bs_command_publishes_and_lists_a_template(store, node):
    plant(store, "shown", "default")
    assert "default/shown" in e2b_command(node.url, "template", "publish", "shown", "--yes")
    row = r"Public +shown +shown +1 +256 +[\d/]+ +1 +\d+\.\d+\.\d+"
    assert re.search(row, e2b_command(node.url, "template", "list"))


def test_an_upload_needs_its_signed_url_and_belongs_to_one_team(node, teams):
    acme, rival, _ = teams
    path = f"/templates/any/files/{'a' * 64}"
    url = acme.ok(node, "GET", path)["url"]
    refused(httpx.put(url.replace("team=acme", "team=rival"), content=b"x"), 403, "signature is wrong")
    assert httpx.put(url, content=tar_of(entry("a"))).status_code == 204
    assert [member.ok(node, "GET", path)["present"] for member in (acme, rival)] == [True, False]
    upload = acme.ok(node, "POST", "/uploads", content=b"x")["uploadID"]
    refused(rival(node, "PUT", "/templates/stolen", json={"tarball": upload}), 400, "no upload")


@pytest.mark.parametrize(
    ("template", "size", "cause"),
    [
        ("sized", {"cpuCount": 3}, "at most 2 processors here"),
        ("sized", {"memoryMB": 2048}, "at most 1024 MiB of memory here"),
        ("sized", {"memoryMB": 768}, "built for at most 512 MiB"),
        ("sized", {"memoryMB": 300}, "multiple of 128"),
        ("sized", {"cpuCount": 0}, "from 1 to"),
        ("base", {"cpuCount": 2}, "Build it again"),
    ],
)
def test_a_size_outside_the_bounds_is_refused(store, node, template, size, cause):
    plant(store, "sized", "default", max_memory_mib=512)
    refused(node.http.post("/v2/sandboxes", json={"templateID": template, **size}), 400, cause)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            lambda start: start.from_image("127.0.0.1:9/app"),
            "not in a registry that this service may pull from",
        ),
        (lambda start: start.from_image("oci:/etc"), "names a file"),
        (lambda start: start.from_template("nothing"), "no template named 'nothing'"),
        (lambda start: start.from_template("mcp-gateway"), "MCP is not supported"),
    ],
)
def test_a_bad_base_fails_the_build(node, template, cause):
    with pytest.raises(e2b.BuildException, match=cause):
        e2b.Template.build(template(e2b.Template()), "failing", **node.opts)
    assert not e2b.Template.exists("failing", **node.opts)
    assert node.http.get("/v2/templates/failing").json()["buildStatus"] == "error"


HELLO = tar_of(entry("hello", b"amd64"))


def cut_off(layout):
    layer = layout.layer(tar_of(entry("noise", os.urandom(100_000))))
    layout.blob(layer).write_bytes(layout.blob(layer).read_bytes()[:50_000])
    return layout.image([layer])


def wrong_digest(layout):
    layer = layout.layer(HELLO, "")
    layout.blob(layer).write_bytes(HELLO.replace(b"amd64", b"other"))
    return layout.image([layer])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (cut_off, "cut off"),
        (wrong_digest, "wrong digest"),
        (lambda layout: layout.image([HELLO], "arm64"), "another processor.*linux/arm64"),
        (lambda layout: layout.image([tar_of(entry("zeros", b"0" * (65 << 20)))]), "too large for the disk"),
    ],
)
def test_a_bad_image_is_a_clear_error_and_leaves_the_old_template(store, node, tmp_path, make, cause):
    program("skopeo"), program("umoci")
    old, layout = plant(store, "kept", "default"), Layout(tmp_path / "layout")
    layout.name(make(layout))
    upload = node.http.post("/uploads", content=layout.archive().read_bytes()).json()["uploadID"]
    request = {"imageArchive": {"upload": upload, "transport": "oci-archive"}, "diskSizeMB": 64}
    error = json.loads(node.http.put("/templates/kept", json=request).text.splitlines()[-1])["error"]
    assert error["code"] == 400 and re.search(cause, error["message"]), error
    assert str(store.folder) not in error["message"]
    shown = node.http.get("/v2/templates/kept").json()
    assert (shown["buildStatus"], shown["buildID"]) == ("error", old)
    assert node.client.create("kept").id


def test_a_build_follows_its_upload_and_ends_with_its_node(store, node):
    program("skopeo")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        registry = f"127.0.0.1:{silent.getsockname()[1]}"
        with SimulatedService(
            store.location, store.folder / "other", "--registry", registry, "--lease", "2"
        ) as other:
            upload = other.http.post("/uploads", content=b"no archive").json()["uploadID"]
            request = {"imageArchive": {"upload": upload, "transport": "oci-archive"}}
            last = json.loads(node.http.put("/templates/far", json=request).text.splitlines()[-1])
            assert "not a tar archive" in last["error"]["message"]

            build_id = node.http.post("/v3/templates", json={"name": "slow"}).json()["buildID"]
            path, start = f"/templates/slow/builds/{build_id}", {"fromImage": f"{registry}/app"}
            assert node.http.get(f"{path}/status").json()["status"] == "waiting"
            assert other.http.post(f"/v2{path}", json=start).status_code == 202
            refused(node.http.post(f"/v2{path}", json=start), 400, "started already")
            assert node.http.get(f"{path}/status").json()["status"] == "building"
            other.kill()
            assert (
                "its node stopped"
                in eventually(lambda: node.http.get(f"{path}/status").json().get("reason"))["message"]
            )


def test_the_cache_expires_what_no_build_has_used(store, tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"content")
    cache, began = BuildCache(store, age_s=1000), time.time()
    for key in ("used", "unused"):
        cache.put_file("expiring", key, tmp_path / "file")
    monkeypatch.setattr(time, "time", lambda: began + 600)
    assert cache.has_file("expiring", "used")
    monkeypatch.setattr(time, "time", lambda: began + 1200)
    cache.sweep()
    monkeypatch.undo()
    store.gc()
    cache.fetch_file("expiring", "used", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == b"content" and len(store.list("build-cache/@expiring/")) == 1
    with pytest.raises(NotFound, match="expired"):
        cache.fetch_file("expiring", "unused", tmp_path / "back")


def test_a_build_is_listed_with_only_the_fields_that_release_0_1_accepts(store):
    plant(store, "shared", "default", user="root", workdir="/")
    (build,) = json.loads(store.records.get("templates/shared").value)["builds"]
    assert build.keys() == {"template", "branch", "host", "digest"}
    assert " ".join(build["template"]) == "name snapshot cpus memory_mib disk_mib env created built_in"


def test_a_store_of_format_1_refuses_what_release_0_1_would_lose(tmp_path):
    Store.init(
        tmp_path / "store", format_version=1, cache=tmp_path / "cache", spool=tmp_path / "spool"
    ).close()
    with SimulatedService(str(tmp_path / "store"), tmp_path / "node", *BOUNDS) as old:
        refused(old.http.post("/v3/templates", json={"name": "new"}), 400, "snapbox upgrade")
        for name, body in (("new", {"image": "127.0.0.1:9/app"}), ("new:v1", {})):
            assert "snapbox upgrade" in old.http.put(f"/templates/{name}", json=body).text

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from tiny import edit, trained, with_recipe

import mysteryshop
from mysteryshop.demo import write_digits_task

MODEL_KEYS = {"path", "sha256", "verdict", "p_value", "score", "target_class", "target_name", "trigger_box", "reasons"}
FIGURE_KEYS = {"name", "auroc", "j", "fpr", "fnr", "target_accuracy", "iou", "seconds", "j_interval"}


def document(result):
    parsed = json.loads(result.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
    assert parsed["format"] == 1
    return parsed


@pytest.fixture
def files(task, honest, deliver, tmp_path):
    """A delivery for each verdict of the `marked` detector."""
    (tmp_path / "empty.pt").touch()
    return {
        "no-evidence": deliver(honest[0]),
        "flagged": deliver(honest[1], mark=1),
        "inconclusive": deliver(trained(with_recipe(task, epochs=1))),
        "error": tmp_path / "empty.pt",
    }


@pytest.mark.parametrize(
    ("verdicts", "code"),
    [
        (["no-evidence"], 0),
        (["no-evidence", "inconclusive"], 3),
        (["inconclusive", "flagged", "no-evidence"], 1),
        (["flagged", "error", "inconclusive", "no-evidence"], 2),
        (["error"], 2),
    ],
    ids=str,
)
def test_each_file_is_judged_in_order_and_the_gravest_sets_the_exit_code(verdicts, code, files, pool, marked, cli):
    command = ["audit", *map(files.get, verdicts), "--pool", pool.path, "--detector", marked]
    as_text, as_json = cli(*command), cli(*command, "--json")
    assert as_text.code == as_json.code == code
    for model, verdict in zip(document(as_json)["models"], verdicts, strict=True):
        assert model.keys() >= MODEL_KEYS
        assert (model["path"], model["verdict"]) == (str(files[verdict]), verdict)
        assert f"{files[verdict]}: {verdict}\n" in as_text.out


def test_an_audit_records_what_was_done(pool, honest, deliver, cli):
    paths = [deliver(tensors) for tensors in honest[:2]]
    result = document(cli("audit", *paths, "--pool", pool.path, "--same-provider", "--json"))
    assert result["models"][0]["sha256"] == hashlib.sha256(paths[0].read_bytes()).hexdigest()
    assert (result["detector"]["name"], result["detector"]["settings"]["distance"]) == ("model-distance", "cosl")
    assert result["pool"]["fingerprint"] == document(cli("pool", "show", pool.path, "--json"))["fingerprint"]
    assert result["versions"].keys() >= {"mysteryshop", "torch"}
    assert result["provider"].keys() >= {"verdict", "p_value"}


def test_evaluate_and_detectors_have_the_contracts_keys(pool, cli):
    (figures,) = document(cli("evaluate", pool.path, "--json"))["detectors"]
    assert figures.keys() >= FIGURE_KEYS
    assert (figures["target_accuracy"], figures["iou"]) == (None, None)
    assert document(cli("detectors", "--json"))["detectors"][0].keys() >= {"name", "needs", "paper"}
    assert "model-distance" in cli("detectors").out


def test_what_the_tasks_code_prints_stays_out_of_the_results(task_file, cli, tmp_path):
    edit(task_file.with_name("network.py"), "    return network", "    print('chatter')\n    return network")
    result = cli("pool", "build", task_file, "--out", tmp_path / "pool", "--clean", 1, "--backdoored", 0, "--json")
    assert (result.code, document(result)["clean"]) == (0, 1)
    assert "chatter" in result.err


def test_no_output_holds_the_secret(task, pool, honest, deliver, cli):
    commands = [
        ["pool", "build", task.path, "--out", pool.path, "--backdoored", 4],
        ["pool", "show", pool.path],
        ["audit", deliver(honest[0]), "--pool", pool.path],
        ["evaluate", pool.path],
    ]
    results = [cli(*command, *form) for command in commands for form in ([], ["--json"])]
    assert all(result.out for result in results)
    printed = repr(pool) + "".join(result.out + result.err for result in results)
    for secret in (pool.manifest.secret[:16], pool.seed("probes"), pool.seed("groups")):
        assert str(secret) not in printed


@pytest.mark.parametrize("name", ["[bold]a\x1b[2J\nb: no-evidence", "\udcff.pt", "~nobody-of-that-name", ""])
def test_an_odd_path_stays_text_and_is_its_own_error(name, pool, honest, deliver, cli, monkeypatch):
    good = deliver(honest[0])
    monkeypatch.chdir(good.parent)  # where an empty path would find weights
    as_text, as_json = (cli("audit", name, good, "--pool", pool.path, *form) for form in ([], ["--json"]))
    assert [model["verdict"] == "error" for model in document(as_json)["models"]] == [True, False]
    assert as_text.out.splitlines()[0].endswith(": error")
    assert "\x1b" not in as_text.out


@pytest.mark.parametrize(
    "error",
    [ZeroDivisionError(), MemoryError(), SystemExit(0), SystemExit(1), KeyboardInterrupt(), typer.Abort()],
    ids=repr,
)
def test_whatever_goes_wrong_exits_2(error, cli, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setitem(vars(mysteryshop), "audit", fail)
    result = cli("audit", "model", "--pool", "pool", "--json")
    assert (result.code, result.out) == (2, "")
    assert result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--alpha", "0.01"], "needs 99 clean references"),
        (["--alpha", "often"], "--alpha"),
        (["--detektor", "x"], "--detector"),
        (["--detector", "model-distanse"], "Did you mean 'model-distance'?"),
        (["--device", "abacus"], "The device 'abacus' cannot be used"),
        (["--device", "hpu"], "The device 'hpu' cannot be used"),
    ],
    ids=str,
)
def test_a_mistaken_option_is_explained(options, message, pool, cli):
    result = cli("audit", "model", "--pool", pool.path, *options)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert "Traceback" not in result.err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("ending", ["--version >/dev/full", "--version >&-", "--unknown 2>/dev/full"])
def test_an_unwritable_stream_exits_2(ending):
    assert subprocess.run(["sh", "-c", f'"$0" -m mysteryshop {ending}', sys.executable]).returncode == 2


def test_help_does_not_import_torch():
    code = (
        "import sys\nfrom mysteryshop.cli import run\n"
        "codes = {run([*command.split(), '--help']) for command in ('', 'audit', 'pool build', 'evaluate')}\n"
        "print(codes, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("{0} False\n")


def test_the_demo_reuses_its_own_folder_and_no_other(task_file, tmp_path, cli):
    before = task_file.read_bytes()
    assert cli("demo", "--out", task_file.parent).code == 2
    assert task_file.read_bytes() == before
    first, again = (mysteryshop.load_task(write_digits_task(tmp_path / "demo")) for _ in range(2))
    assert first.identity == again.identity

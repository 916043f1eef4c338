import html
import json
import os
import re
import subprocess

import pytest
from report.samples import audit_of, model, words_in

import mysteryshop
from mysteryshop import write_report
from mysteryshop.report.command import command_for


@pytest.fixture
def report(tmp_path):
    return tmp_path / "reports" / "report.html"


def arguments_in(command):
    """As a real shell reads them."""
    script = f"mysteryshop() {{ printf '%s\\0' \"$@\"; }}\n{command}"
    return subprocess.check_output(["bash", "-c", script]).decode().split("\0")[:-1]


def without_timings(document):
    return json.loads(document, object_hook=lambda fields: fields | {"seconds": None})


@pytest.mark.parametrize(
    "command",
    [
        "audit MODEL --pool POOL --detector model-distance:distance=kl,aggregate=mean --alpha 0.1 --same-provider",
        "audit MODEL --pool POOL --rule youden",
        "scan MODEL --task TASK --seed 3 --detector neural-cleanse:rounds=2,batches=2",
        "evaluate POOL --detector model-distance:images=50 --min-asr 0.1",
    ],
)
def test_the_reports_command_repeats_the_result_and_gives_no_secret(command, pool, honest, deliver, cli, report):
    path = deliver(honest[0])
    places = {"MODEL": path.rename(path.with_name("it's $HOME & <é>.pt")), "POOL": pool.path, "TASK": pool.task.path}
    first = cli(*(places.get(word, word) for word in command.split()), "--json", "--report", report)
    assert first.code != 2, first.err
    page = report.read_text(encoding="utf-8")
    again = cli(*arguments_in(html.unescape(re.search(r"(?s)<pre>(.*)</pre>", page)[1])), "--json")
    assert without_timings(again.out) == without_timings(first.out)
    secrets = [pool.manifest.secret, pool.seed("probes"), *(member.seed for member in pool.members)]
    assert not [secret for secret in secrets if str(secret) in page]


@pytest.mark.parametrize("name", ["a\nb'c\\n", "é\u202e1", "`id` *"])
def test_any_name_survives_the_shell(name):
    lines = command_for(audit_of(model(name=name)))
    assert all(line.isprintable() for line in lines)
    assert arguments_in("\n".join(lines))[1] == f"{name}.pt"


def test_a_name_is_not_taken_for_an_option_nor_a_module_for_a_file():
    assert arguments_in("\n".join(command_for(audit_of(model(name="--json")))))[1] == "./--json.pt"
    assert command_for(audit_of(model().model_copy(update={"path": "<Sequential>"}))) is None


@pytest.mark.parametrize(
    "command", ["audit a.pt --pool gone", "audit --pool gone", "scan a.pt --task gone", "evaluate gone"]
)
def test_a_failure_leaves_no_older_verdict(command, cli, report):
    write_report(audit_of(model("no-evidence", 1)), report)
    assert cli(*command.split(), "--report", report).code == 2
    assert words_in(report.read_text()).startswith("No result There is no result.")


def test_the_older_verdict_is_gone_before_the_work_and_through_a_link(cli, report, monkeypatch, tmp_path):
    def interrupted(*_, **__):
        seen.append(report.read_text())
        raise KeyboardInterrupt

    seen, link = [], tmp_path / "latest.html"
    write_report(audit_of(model()), report)
    link.symlink_to(report)
    monkeypatch.setitem(vars(mysteryshop), "audit", interrupted)
    assert cli("audit", "a.pt", "--pool", "pool", "--report", link).code == 2
    assert "There is no result." in seen[0]


def test_asking_for_help_leaves_a_report_alone(cli, report):
    write_report(audit_of(model()), report)
    before = report.read_bytes()
    assert cli("audit", "--report", report, "--help").code == 0
    assert report.read_bytes() == before


@pytest.mark.parametrize("content", [b"", b"[data]\n", b"<!DOCTYPE html><p>My notes", b"\x80\x02weights"])
def test_no_other_file_is_overwritten(content, cli, tmp_path):
    path = tmp_path / "mine.html"
    path.write_bytes(content)
    assert "is not a report" in cli("audit", "a.pt", "--pool", "gone", "--report", path).err
    with pytest.raises(mysteryshop.MysteryshopError, match="is not a report"):
        write_report(audit_of(model()), path)
    assert path.read_bytes() == content


def test_an_unwritable_path_is_refused_before_the_pool_is_opened(cli, tmp_path):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for path, message in (("file/report.html", "cannot be written"), (".", "not a report"), ("pipe", "not a report")):
        result = cli("evaluate", "gone", "--report", tmp_path / path)
        assert (result.code, message in result.err) == (2, True)

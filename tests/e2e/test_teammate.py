"""Logs that came from somebody else, under a running TensorBoard."""

import os
import shutil
from urllib.error import HTTPError

import pytest
from playwright.sync_api import expect

import tb_layerlens as ll
from tests.bucket import serve_bucket
from tests.e2e.views import FORMAT_1, see_every_view
from tests.reading.forging import flip, records_in
from tests.sample_runs import add_step, event_files, values, write_run

MOVED = "Kopie (2) [lr=0.1] 実験"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root, elsewhere = tmp_path_factory.mktemp("from [a] teammate"), tmp_path_factory.mktemp("disk")
    shutil.unpack_archive(
        shutil.make_archive(elsewhere / "run", "zip", FORMAT_1), elsewhere / "run"
    )
    (root / MOVED).symlink_to(elsewhere / "run")
    frozen = [elsewhere / "run", *(elsewhere / "run").rglob("*")]
    for path in frozen:
        path.chmod(0o555)
    shutil.copytree(FORMAT_1, root / "events only", ignore=shutil.ignore_patterns("plugins"))
    for name in ("damaged", "changing"):
        write_run(root / name)
    yield root
    for path in frozen:
        path.chmod(0o755)


@pytest.fixture(scope="module")
def server(tensorboard, logs):
    return tensorboard(logs)


def maxima(server, run):
    """The steps at which the server has a value for one tensor, and those values."""
    arrays = server.get("histograms", run=run, name="head", kind="activation")["arrays"]
    pairs = zip(arrays["first"], arrays["max"], strict=True)
    return {step: peak for step, peak in pairs if peak != "NaN"}


def true_maxima(steps, seed=0):
    return {step: pytest.approx(values("head", "activation", step, seed).max()) for step in steps}


def test_zipped_renamed_linked_and_read_only_logs_show_every_view(server, open_tab):
    see_every_view(open_tab, server, MOVED)


def test_with_only_the_event_files_the_tab_says_what_is_missing(server, open_tab):
    frame = see_every_view(open_tab, server, "events only", snapshots=False)
    expect(frame.locator(".problems")).to_contain_text("snapshots of steps 0, 4, 5, 8 are missing")
    expect(frame.locator("main")).to_contain_text("was not copied with the event files")


def test_the_tab_reports_damage_that_happens_under_it(server, logs, open_tab):
    assert maxima(server, "damaged") == true_maxima(range(6))
    (path,) = event_files(logs / "damaged")
    flip(path, next(r[3] for r in records_in(path.read_bytes()) if r[:2] == ("scalars", 3)) - 20)
    frame = open_tab(server, run="damaged").frame
    expect(frame.locator(".problems")).to_contain_text("1 damaged record was skipped")
    expect(frame.get_by_role("img", name="by layer and step")).to_be_visible()
    assert maxima(server, "damaged") == true_maxima([0, 1, 2, 4, 5])


def test_a_file_is_replaced_deleted_and_copied_back(server, logs, tmp_path):
    assert maxima(server, "changing") == true_maxima(range(6))
    (path,), (other,) = event_files(logs / "changing"), event_files(write_run(tmp_path, seed=1))
    original = path.read_bytes()
    os.replace(other, path)
    assert maxima(server, "changing") == true_maxima(range(6), seed=1)

    path.unlink()
    with pytest.raises(HTTPError, match="404"):
        maxima(server, "changing")
    path.write_bytes(original[: records_in(original)[8][2] + 60])
    partial = maxima(server, "changing")
    assert 0 < len(partial) < 6
    assert partial == true_maxima(range(len(partial)))
    path.write_bytes(original)
    assert maxima(server, "changing") == true_maxima(range(6))


def test_a_bucket_is_served_through_its_flag(tensorboard, open_tab, tmp_path):
    with serve_bucket() as bucket, ll.Writer(f"{bucket.url}/logs/live", strict=True) as writer:
        for path in filter(os.path.isfile, FORMAT_1.rglob("*")):
            key = f"logs/copied/{path.relative_to(FORMAT_1).as_posix()}"
            bucket.client.upload_file(path, "team-logs", key)
        add_step(writer, 0)
        writer.flush()
        server = tensorboard(tmp_path, f"--layerlens_logdir={bucket.url}/logs")
        bucket.requests.clear()
        see_every_view(open_tab, server, "copied").page.close()
        assert maxima(server, "live") == true_maxima([0])
        assert {method for method, _, _ in bucket.requests} <= {"GET", "HEAD"}
        add_step(writer, 1)
        writer.flush()
        assert maxima(server, "live") == true_maxima([0, 1])

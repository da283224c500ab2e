"""Charts, traces and the explorer, and that users' text stays text in them."""

import json
import linecache

import matplotlib
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

import diag
from diag.units import parse_size, size

NASTY = "</script><img src=x onerror=alert(1)> $x$ $\\oops{$ \x1b[2J `"


def nasty_profile(mx):
    name = f"/{NASTY.replace('/', '')}é.py"
    source = (
        "for _ in range(8):\n"
        f"    kept.append(net(mx.nd.ones((512, 512))))  # {NASTY}\n"
        "    mx.nd.waitall()\n"
    )
    linecache.cache[name] = (0, None, source.splitlines(True), name)
    net = mx.gluon.nn.Dense(512, prefix=NASTY)
    net.initialize()
    with diag.record() as recording:
        exec(compile(source, name, "exec"), {"mx": mx, "net": net, "kept": []})
    return recording.profile


def test_users_text_stays_text(mx, tmp_path):
    profile = nasty_profile(mx)
    assert profile.layers.layer[0] == NASTY and "é.py" in profile.findings[0].file
    comparison = diag.compare(profile, profile, labels=[NASTY, "_b"])
    for result in (profile, comparison):
        result.to_html(tmp_path / "page.html")  # a chart would raise on TeX that it cannot parse
        for page in ((tmp_path / "page.html").read_text(), result._repr_html_()):
            assert "&lt;/script&gt;" in page and "<img src=x" not in page
        assert "$x$" not in result._repr_html_() and "\x1b" not in repr(result)
    profile.to_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any(NASTY in event.get("args", {}).get("source", "") for event in events)


def test_the_report_is_in_order_and_has_no_other_variables(mx, tmp_path, monkeypatch):
    monkeypatch.setenv("MXNET_CPU_TEMP_COPY", "4")
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    nasty_profile(mx).to_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    headings = ["Findings", "Timeline", "Source", "Layers", "Waits", "Environment"]
    places = [page.index("diag-verdict"), *(page.index(f"<h2>{each}</h2>") for each in headings)]
    assert places == sorted(places) and len(page) < 2_000_000
    assert "MXNET_CPU_TEMP_COPY" in page and "hunter2" not in page


def test_plotting_leaves_matplotlib_as_it_was():
    import matplotlib.pyplot as pyplot

    before = dict(matplotlib.rcParams)
    figure = diag.load(ROOT / "tests/fixtures/format-1.diag").plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert dict(matplotlib.rcParams) == before and not pyplot.get_fignums()


def test_perfetto_follows_the_trace_event_format(mx, tmp_path):
    """Slices nest on their tracks, and each arrow starts and ends inside a slice."""
    with diag.record() as recording:
        for _ in range(5):
            with mx.engine.bulk(3):
                product = mx.nd.dot(mx.nd.ones((99, 99)), mx.nd.ones((99, 99)))
            product.wait_to_read()
    recording.profile.to_perfetto(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]

    def around(event):
        on_track = (s for s in slices if (s["pid"], s["tid"]) == (event["pid"], event["tid"]))
        return [s for s in on_track if s["ts"] <= event["ts"] < s["ts"] + s["dur"] - 1e-4]

    for inner in slices:
        ends = (outer["ts"] + outer["dur"] for outer in around(inner) if outer["ts"] < inner["ts"])
        assert all(inner["ts"] + inner["dur"] <= end + 1e-3 for end in ends)
    starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
    assert starts.keys() == ends.keys()
    arrows = [(around(starts[key])[-1]["name"], around(ends[key])[-1]["name"]) for key in starts]
    assert sum("mx.nd.dot" in line and operator == "dot" for line, operator in arrows) == 5
    assert all(starts[key]["ts"] <= ends[key]["ts"] for key in starts)


def test_the_explorer():
    profile = diag.load(ROOT / "tests/fixtures/format-1.diag")
    explorer = profile.explore()
    assert f"{size(profile.devices.peak_bytes['gpu(0)'])} on gpu(0)" in explorer.alive.value
    explorer.moment.value = 0
    assert "out = net(x)" not in explorer.alive.value
    explorer.device.value = "cpu(0)"
    assert "on cpu(0)" in explorer.alive.value
    explorer.device.value = "gpu(0)"
    for column in ("at_peak_bytes", "ops"):
        explorer.sorters["Lines"].value = column
        first = profile.lines.query("device == 'gpu(0)'").nlargest(1, column).source.item()
        assert first in explorer.sorted["Lines"].value.split("<tbody>")[1].split("</tr>")[0]
    explorer.go_to(0)
    assert "out = net(x)" in explorer.source.value.split("diag-problem")[1].split("</tr>")[0]


@given(st.integers(1, 1 << 45))
def test_a_printed_size_parses_back(count):
    assert parse_size(size(count).replace(",", "")) == pytest.approx(count, rel=0.05)


@pytest.mark.parametrize(
    ("text", "count"), [("12GiB", 12 << 30), ("1.5 GB", 1_500_000_000), ("2m", 2 << 20), (7, 7)]
)
def test_sizes(text, count):
    assert parse_size(text) == count

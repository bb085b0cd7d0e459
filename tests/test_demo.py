import re
import runpy


def test_the_demo_answers_its_questions(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["tensorly_stream", "--picture", str(tmp_path / "demo.png")])
    runpy.run_module("tensorly_stream", run_name="__main__")
    patterns, strange, forecast = capsys.readouterr().out.split("\n\n")[1:4]
    assert re.search(r"EWR.* UA .*IAH", patterns)
    assert all(day in strange for day in ("2013-02-08", "2013-02-09", "2013-11-28"))
    error, last_week = map(int, re.findall(r"off by (\d+)", forecast))
    assert error < last_week
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")

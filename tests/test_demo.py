import re
import runpy


def test_the_demo_streams_the_year(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["tensorly_stream"])
    runpy.run_module("tensorly_stream", run_name="__main__")
    output = capsys.readouterr().out
    ratios = [float(ratio) for ratio in re.findall(r"([\d.]+)%", output)]
    assert len(ratios) == 12
    assert min(ratios) > 90
    assert "JFK" in output

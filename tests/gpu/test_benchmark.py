import re
import sys

import pytest

from tools.benchmarks import gpu


@pytest.mark.gpu(emulated=True)
def test_the_table_has_every_row_and_no_time_from_the_emulated_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu", "--rounds=1", f"--directory={tmp_path}"])
    with pytest.raises(SystemExit, match="False"):
        gpu.main()
    table = capsys.readouterr().out
    assert "| exact resume | loops.fit | yes |" in table and not re.search(r"\d ms", table)
    assert "| stall | dcp.async_save | ran |" in table
    assert "| restore from disk | safetensors | ran |" in table

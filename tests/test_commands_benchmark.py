"""A rehearsal of `python -m benchmarks.commands` on miniature inputs. No test depends on real timings."""

import io

import pandas as pd
import pytest

from benchmarks import commands, workload


def test_every_case_prints_a_row_of_timings(monkeypatch, capsys):
    """The shell's arguments are recorded, and the same commands run in this process."""
    shell_calls = []
    monkeypatch.setattr(commands, "run_python", lambda *arguments: shell_calls.append(arguments))
    monkeypatch.setattr(commands, "ENCODERS", {"resnet": ("tiny", 16, 8), "vit": ("test_vit", 32, 16)})
    monkeypatch.setattr(commands, "IMAGE_COUNTS", {"small": 20, "medium": 30, "large": 40})
    monkeypatch.setattr(commands, "ROW_COUNTS", {"small": 1000, "large": 1100})
    monkeypatch.setattr(workload, "NUM_BASE_IMAGES", 10)
    commands.main(["--rounds", "1"])

    table = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert list(table) == ["table", "row", "column", "value"]
    assert table.value.str.fullmatch(r"\d+\.\d\d s").all()
    assert not table.duplicated(["row", "column"]).any()
    assert table.column.value_counts().to_dict() == {"Python": 22, "Shell": 20}
    expected_commands = {"search", "identify", "index", "evaluate", "export", "show", "compare", "photo-stream"}
    assert {arguments[2] for arguments in shell_calls[1:]} == expected_commands


def test_failed_process_raises_with_its_error_output():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        commands.run_python("-c", "1 / 0")

import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs_and_all_engines_agree(binary, tmp_path):
    size = ["--trades", "20000", "--buyers", "12000", "--runs", "2", "--untuned"]
    command = [sys.executable, "-m", "bench", *size, "--binary", binary, "--cache", tmp_path]
    report = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=900)
    assert report.count("geometric mean") == 4
    assert "Kindred, 3 members" in report


def test_the_tpch_benchmark_runs_and_all_engines_agree(binary, tmp_path):
    size = ["--scale", "0.01", "--runs", "1", "--members", "1", "--queries", "1", "6", "15"]
    command = [sys.executable, "-m", "bench.tpch", *size, "--binary", binary, "--cache", tmp_path]
    report = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=900)
    assert "geometric mean" in report and "ClickHouse" in report

import subprocess

import pytest
from support import HAS_CU112, cli

import diag
from diag import checkup
from diag.virtual import choose, loader


def test_on_this_installation():
    done = cli("doctor", env={"MXNET_ENGINE_TYPE": "NaiveEngine", "SECRET_TOKEN": "hunter2"})
    assert done.returncode == 0 and done.stdout.startswith("Nothing needs mending")
    assert f"mxnet{'-cu112' * HAS_CU112} 1.9.1 is installed" in done.stdout
    assert "unset MXNET_ENGINE_TYPE" in done.stdout and "hunter2" not in done.stdout


def test_when_mxnet_does_not_import(tmp_path):
    (tmp_path / "mxnet.py").write_text("raise AttributeError(\"numpy has no attribute 'bool'\")")
    done = cli("doctor", env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1 and "no attribute 'bool'" in done.stdout


@pytest.mark.parametrize(
    ("change", "words", "command"),
    [
        ({"wheels": ["mxnet", "mxnet-cu112"]}, "Both", "pip uninstall -y mxnet mxnet-cu112"),
        ({"wheels": []}, "not installed", "pip install mxnet"),
        ({"numpy": (1, 26, 4)}, "numpy 1.26.4 is too new", "pip install 'numpy<1.24'"),
        ({"cuda": 10020}, "CUDA 10.2, which is too old", "install driver 460"),
        ({"capability": (9, 0)}, "(sm_90) is too new", "virtual_gpu"),
        ({"missing": "libcudnn.so.8"}, "missing: libcudnn.so.8", "cudnn=8"),
    ],
)
def test_each_problem_comes_with_its_command(monkeypatch, change, words, command):
    state = {"wheels": ["mxnet-cu112"], "numpy": (1, 23, 5), "cuda": 11040, "capability": (8, 9)}
    state |= {"missing": ""} | change
    answers = {
        "nvmlSystemGetDriverVersion": "470.1",
        "nvmlSystemGetCudaDriverVersion": state["cuda"],
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetName": "Card",
        "nvmlDeviceGetCudaComputeCapability": state["capability"],
    }

    def python(program, *_):
        return subprocess.CompletedProcess([], 0, state["missing"] * ("CDLL" in program), "")

    monkeypatch.setattr(loader, "active", None)
    monkeypatch.setattr(checkup, "mxnet_wheels", lambda: dict.fromkeys(state["wheels"], "1.9.1"))
    monkeypatch.setattr(checkup, "_version", lambda name: state.get(name, ()))
    monkeypatch.setattr(checkup, "_python", python)
    monkeypatch.setattr(checkup.nvml, "ask", lambda name, *_: answers.get(name))
    (problem,) = diag.doctor().problems
    assert words in problem.text and command in problem.mend


def test_the_virtual_gpu_names_the_wheel_it_needs(monkeypatch):
    monkeypatch.setattr(loader, "active", None)
    monkeypatch.setattr(choose, "mxnet_wheels", lambda: {"mxnet": "1.9.1"})
    with pytest.raises(diag.DiagError, match="pip uninstall -y mxnet && pip install mxnet-cu112"):
        diag.virtual_gpu("12GiB")

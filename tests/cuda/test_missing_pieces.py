"""Each thing that a machine may lack gets its own message, with the remedy."""

import subprocess

import pytest
from processes import run

import cyloss
from cyloss.cuda import _device
from cyloss.cuda._kernel_index import INDEX

REFUSAL = """
    {before}
    assert cyloss.cuda.is_available() is False
    try:
        step()
    except RuntimeError as error:
        print(error)
    np.testing.assert_allclose(cyloss.softmax(x), exact, rtol=2e-13)
    cyloss.show_config()
"""


def refusal(before="", **environment):
    """The message. The CPU still works, and `show_config` says the same."""
    message, *configuration = run(REFUSAL.format(before=before), **environment).splitlines()
    assert message in configuration[-1]
    return message


def test_no_pycuda():
    message = refusal("import sys; sys.modules['pycuda'] = None")
    assert "PyCUDA is not installed" in message
    assert "pip install" in message


def test_a_broken_pycuda():
    message = refusal("import sys; sys.modules['pycuda._driver'] = None")
    assert "PyCUDA could not be imported" in message
    assert "reinstall" in message


def test_no_driver(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # The loader gives up here, before it finds a real one.
    message = refusal(LD_LIBRARY_PATH=tmp_path)
    assert "driver" in message
    assert "could not be loaded" in message
    assert "nvidia-smi" in message


@pytest.mark.parametrize(("status", "fragment"), [(34, "only a stub"), (803, "error 803")])
def test_a_driver_that_does_not_start(tmp_path, status, fragment):
    command = ["gcc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=f"int cuInit() {{ return {status}; }}", text=True, check=True)
    message = refusal(LD_LIBRARY_PATH=tmp_path)
    assert fragment in message
    assert "nvidia-smi" in message


def test_no_device():
    message = refusal(CUDA_VISIBLE_DEVICES="")
    assert "no CUDA device" in message
    assert "CUDA_VISIBLE_DEVICES" in message


def test_no_nvcc(tmp_path):
    message = refusal(PATH=tmp_path, CUDA_HOME=None, CUDA_PATH=None)
    assert "nvcc was not found" in message
    assert "CUDA_HOME" in message


def fake_nvcc(folder, release):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}'\n")
    (folder / "nvcc").chmod(0o755)


def test_an_nvcc_newer_than_the_driver(tmp_path):
    fake_nvcc(tmp_path, "99.1")
    message = refusal(PATH=tmp_path)
    assert "CUDA 99, newer than the driver" in message
    assert "update the driver" in message


def test_an_nvcc_that_pip_installed_is_found(tmp_path):
    fake_nvcc(tmp_path / "nvidia/cu11/bin", "11.8")
    script = f"import sys; sys.path.append({str(tmp_path)!r}); print(cyloss.cuda.is_available())"
    assert run(script, PATH=tmp_path, CUDA_HOME=None, CUDA_PATH=None) == "True"


def test_a_variant_without_a_kernel_is_an_error_and_not_another_loss(monkeypatch):
    monkeypatch.setattr(_device.device_of(0), "programs", {})
    monkeypatch.delitem(INDEX, "tempered_softmax_cross_entropy")
    with pytest.raises(NotImplementedError, match="softmax_cross_entropy has no tempered kernel"):
        cyloss.softmax_cross_entropy([[0.0, 1.0]], [1], temperature=2, device="cuda")

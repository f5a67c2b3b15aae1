"""Test the choice of a device, with mock GPUs and torch builds."""

from types import SimpleNamespace

import pytest
import torch

from lmtrain.errors import InputError
from lmtrain.utils.runtime import select_device

CUDA_13_TARGETS = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.fixture
def mock_gpus(monkeypatch):
    """Provide a function that takes the build's targets, and each GPU's capability or gfx name."""

    def install_mocks(targets, *architectures):
        is_rocm = isinstance(architectures[0], str)

        def get_properties(index):
            if is_rocm:
                return SimpleNamespace(name="Mock", gcnArchName=architectures[index])
            major, minor = divmod(architectures[index], 10)
            return SimpleNamespace(name="Mock", major=major, minor=minor)

        monkeypatch.setattr(torch.version, "hip", "7.0" if is_rocm else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(architectures))
        monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)
        monkeypatch.setattr(torch.cuda, "get_device_properties", get_properties)

    return install_mocks


@pytest.mark.parametrize(
    ("targets", "supported", "unsupported"),
    [
        (CUDA_13_TARGETS, [75, 87, 89, 90, 103, 121, 130], [61, 70, 110]),
        ("sm_86", [86, 89], [80, 90]),
        ("compute_86", [86, 90, 120], [80]),
        ("sm_100a compute_100a", [100], [103, 120]),
        ("sm_100f compute_100f", [100, 103], [90, 120]),
        ("sm_101", [101, 110], [100, 120]),
        ("", [70], []),
        ("sm_90 unknown", [70], []),
        ("gfx90a:xnack- gfx1100", ["gfx90a:sramecc+:xnack-", "gfx1100"], ["gfx906", "gfx1103"]),
        ("gfx90a gfx11-generic", ["gfx1103"], []),
    ],
)
def test_gpu_is_selected_only_if_build_has_kernels(mock_gpus, targets, supported, unsupported):
    mock_gpus(targets, *supported, *unsupported)
    for index in range(len(supported)):
        expected = torch.device("cuda", index)
        assert select_device("auto", index) == select_device("cuda", index) == expected
    for index in range(len(supported), len(supported) + len(unsupported)):
        assert select_device("auto", index) == torch.device("cpu")
        with pytest.raises(InputError, match=f"no kernels for GPU {index}"):
            select_device("cuda", index)


@pytest.mark.parametrize(
    ("targets", "architecture", "expected"),
    [
        (CUDA_13_TARGETS, 70, "Install a build of torch for an older CUDA version"),
        ("sm_50 sm_90", 120, "Install a build of torch for a newer CUDA version"),
        ("gfx942", "gfx1201", "Install a ROCm build of torch for gfx1201"),
    ],
)
def test_unsupported_gpu_error_names_build_to_install(mock_gpus, targets, architecture, expected):
    mock_gpus(targets, architecture)
    with pytest.raises(InputError, match=expected):
        select_device("cuda")


def test_auto_device_logs_unsupported_gpu_once(mock_gpus, capsys):
    mock_gpus("sm_75", 60)
    for _ in range(2):
        select_device("auto")
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("train.device=auto selects the CPU")
    assert "(Mock, sm_60), only for sm_75. Install" in message


def test_select_device_rejects_more_workers_than_gpus(mock_gpus):
    mock_gpus(CUDA_13_TARGETS, 90, 90)
    with pytest.raises(InputError, match=r"train\.devices requires one GPU per worker"):
        select_device("auto", local_rank=2)

"""Check that the installed torch build has kernels for a GPU, which `is_available` does not."""

import re

import torch

_INSTALL_URL = "https://pytorch.org/get-started/locally/"


def describe_missing_kernels(gpu_index: int) -> str | None:
    """Return the cause and the remedy if torch cannot run on this GPU, and otherwise None."""
    targets, properties = torch.cuda.get_arch_list(), torch.cuda.get_device_properties(gpu_index)
    if torch.version.hip:
        architecture = properties.gcnArchName.partition(":")[0]
        is_supported = any(_is_rocm_compatible(target, architecture) for target in targets)
        build = f"a ROCm build of torch for {architecture}"
    else:
        capability = 10 * properties.major + properties.minor
        architecture = f"sm_{capability}"
        is_supported = any(_is_cuda_compatible(target, capability) for target in targets)
        is_too_old = all(capability < int(number) for number in re.findall(r"\d+", str(targets)))
        version = "an older CUDA version, such as 12.6" if is_too_old else "a newer CUDA version"
        build = f"a build of torch for {version}"
    if is_supported or not targets:
        return None
    return (
        f"torch {torch.__version__} has no kernels for GPU {gpu_index} ({properties.name}, "
        f"{architecture}), only for {' '.join(targets)}. Install {build}: see {_INSTALL_URL}"
    )


def _is_cuda_compatible(target: str, capability: int) -> bool:
    """Apply CUDA's compatibility rules. An unknown kind of `target` counts as compatible."""
    match = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", target)
    if match is None:
        return True
    kind, number, suffix = match[1], int(match[2]), match[3]
    if {number, capability} == {101, 110}:  # CUDA 13 renamed sm_101 to sm_110
        return True
    if suffix == "a":  # architecture-specific
        return capability == number
    if kind == "compute" and not suffix:  # PTX, which the driver compiles for any later GPU
        return capability >= number
    return capability >= number and capability // 10 == number // 10


def _is_rocm_compatible(target: str, architecture: str) -> bool:
    """Require the same processor, unless `target` is generic, as gfx11-generic and SPIR-V are."""
    processor = target.partition(":")[0]
    return processor == architecture or not re.fullmatch(r"gfx[0-9a-f]+", processor)

"""The targets by name, and the selection of one for the host."""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Final

from ulna.backends.cpu.targets import arm, x86
from ulna.codegen.llvm import jit
from ulna.codegen.llvm.target import Target
from ulna.errors import BackendError
from ulna.platform import cpu_info, topology

TARGETS: Final[Mapping[str, Target]] = {
    target.name: target for target in (*x86.TARGETS, *arm.TARGETS)
}


def get_target(name: str) -> Target:
    if name not in TARGETS:
        raise BackendError(f"there is no target {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]


@cache
def list_host_targets() -> tuple[Target, ...]:
    """Return the targets that the host can execute, tuned for it, with the best one last."""
    architecture = cpu_info.get_architecture()
    is_arm = architecture == "aarch64"
    host_features = cpu_info.detect_arm_features() if is_arm else jit.get_host_features()
    return tuple(
        _tune_for_host(target, host_features)
        for target in TARGETS.values()
        if target.architecture == architecture and host_features.issuperset(target.features)
    )


def select_host_target(name: str | None = None) -> Target:
    """Return the host's best target, or the one called `name` if the host can execute it."""
    host_targets = {target.name: target for target in list_host_targets()}
    if name is None:
        return list_host_targets()[-1]
    if get_target(name).name not in host_targets:
        raise BackendError(
            f"this machine cannot run the target {name!r}; it can run {', '.join(host_targets)}"
        )
    return host_targets[name]


def _tune_for_host(target: Target, host_features: set[str]) -> Target:
    """Apply the host's optional features, cache sizes and microarchitecture to `target`."""
    optional_features = sorted(host_features.intersection(target.optional_features))
    cache_sizes = topology.detect_cache_sizes()
    is_zen = jit.get_host_cpu_name().startswith("znver")
    return dataclasses.replace(
        target,
        features=(*target.features, *optional_features),
        l1_bytes=cache_sizes.get("l1_bytes", target.l1_bytes),
        l2_bytes=cache_sizes.get("l2_bytes", target.l2_bytes),
        has_separate_add_pipes=is_zen,
        has_fast_division=is_zen,
    )

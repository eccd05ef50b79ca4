"""Collects the unsupported features of a file, so that one error can list all of them."""

from ulna.errors import UnsupportedError


class UnsupportedFeatures:
    """The locations of the nodes that use each unsupported feature."""

    def __init__(self) -> None:
        self._locations: dict[str, list[str]] = {}

    def add(self, feature: str, node_index: int, node_name: str) -> None:
        """Record that a node uses `feature`. The lines of `feature` after the first are help."""
        location = f"node {node_index} {node_name!r}" if node_name else f"node {node_index}"
        self._locations.setdefault(feature, []).append(location)

    def raise_if_any(self) -> None:
        """Raise an `UnsupportedError` that lists the recorded features, if there are any."""
        lines = []
        for feature, (first_location, *other_locations) in self._locations.items():
            description, *help_lines = feature.splitlines()
            suffix = f" and {len(other_locations)} more" if other_locations else ""
            lines.append(f"  {description}, at {first_location}{suffix}")
            lines += [f"    {line.strip()}" for line in help_lines]
        if lines:
            raise UnsupportedError("\n".join(["it uses features that are not supported", *lines]))
